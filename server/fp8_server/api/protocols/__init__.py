"""Each protocol translates its requests to jobs, and their deltas to its replies."""

from fp8_server.api.protocols import chat, completions, messages, responses, sagemaker, tgi, tokens

ROUTES = (
    *completions.ROUTES,
    *chat.ROUTES,
    *responses.ROUTES,
    *messages.ROUTES,
    *tgi.ROUTES,
    *tokens.ROUTES,
    *sagemaker.ROUTES,
)
