"""Each protocol translates its requests to jobs, and their deltas to its replies."""

from fp8_server.api.protocols import chat, completions, sagemaker, tgi, tokens

ROUTES = (*completions.ROUTES, *chat.ROUTES, *tgi.ROUTES, *tokens.ROUTES, *sagemaker.ROUTES)
