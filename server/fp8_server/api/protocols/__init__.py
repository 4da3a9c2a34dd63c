"""Each protocol translates its requests to jobs, and their deltas to its replies."""

from fp8_server.api.protocols import chat, completions, tgi

ROUTES = (*completions.ROUTES, *chat.ROUTES, *tgi.ROUTES)
