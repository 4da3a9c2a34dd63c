"""The functions of `reference`, in Triton. They only read the scores, and apply masks and ranges as they load them."""

from fp8_server.engine.run.sampling.kernels.draws import draw, draw_greedily
from fp8_server.engine.run.sampling.kernels.ranking import logprobs
from fp8_server.engine.run.sampling.kernels.truncation import truncate

__all__ = ["draw", "draw_greedily", "logprobs", "truncate"]
