"""Log-probabilities, computed on the device and read once their step has ended."""

from torch import Tensor

from fp8_server.engine.messages import Logprobs


class PendingLogprobs:
    def __init__(self, scores: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        """For each row of `scores`: its entry of `tokens`, and as many of the likeliest as `alternatives` says."""
        logprobs = scores.log_softmax(1)
        chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])[:, 0]
        top = logprobs.topk(min(max(alternatives), scores.shape[1]))
        self._alternatives = alternatives
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in (chosen, top.indices, top.values)]

    def read(self) -> list[Logprobs]:
        rows = zip(*(copy.tolist() for copy in self._copies), self._alternatives, strict=True)
        return [Logprobs(chosen, list(zip(ids, values, strict=True))[:count]) for chosen, ids, values, count in rows]
