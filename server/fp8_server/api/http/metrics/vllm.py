"""Prometheus metrics under vLLM's names, which routers and its dashboards read."""

from collections.abc import Iterator, Mapping, Sequence, Sized

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fp8_server.api.http.metrics.exposition import Histogram, render, render_histograms
from fp8_server.engine.messages import StepReport
from fp8_server.engine.options import EngineInfo
from fp8_server.text.events import FinishReason
from fp8_server.text.jobs import Choice

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(7) for step in (1, 2, 5)]


class VllmMetrics:
    def __init__(self, info: EngineInfo, labels: Mapping[str, str]) -> None:
        self._info = info
        self._labels = labels
        self._last = StepReport([], [], [], None, 0.0, running=0, waiting=0, held_tokens=0)
        self.unstarted: Sized = ()  # An engine in a long step, or stuck, has not yet counted these as waiting.
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._generated_tokens = 0
        self._finished = {"stop": 0, "length": 0}
        self._histograms: list[Histogram] = []
        histogram = self._histogram
        self.token_gaps = histogram("inter_token_latency_seconds", "Between two tokens of a sequence")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to a sequence's first token")
        self._total = histogram("e2e_request_latency_seconds", "From arrival to a request's last token")
        self._queue = histogram("request_queue_time_seconds", "Of waiting for the first step")
        self._prompt_lengths = histogram("request_prompt_tokens", "Prompt tokens of a sequence", _TOKENS)
        self._output_lengths = histogram("request_generation_tokens", "Tokens that a sequence generated", _TOKENS)

    def observe_step(self, report: StepReport) -> None:
        self._last = report
        self._generated_tokens += len(report.tokens)

    def observe_first_token(self, seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._first_token.observe(seconds)
        self._prompt_tokens += prompt_tokens
        self._cached_tokens += cached_tokens

    def count_finish(self, reason: FinishReason) -> None:
        self._finished["length" if reason is FinishReason.LENGTH else "stop"] += 1

    def observe_success(self, timings: dict[str, float], choices: Sequence[Choice]) -> None:
        self._total.observe(timings["total"])
        self._queue.observe(timings["queue"])
        for choice in choices:
            self._prompt_lengths.observe(len(choice.job.prompt))
            self._output_lengths.observe(choice.generated)

    def render(self) -> str:
        return render([*self._gauges(), *self._counters(), *self._drafts()], self._labels) + render_histograms(
            self._histograms
        )

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> Histogram:
        self._histograms.append(Histogram(f"vllm:{name}", meaning, bounds, self._labels))
        return self._histograms[-1]

    def _gauges(self) -> Iterator[Metric]:
        capacity = self._info.max_batch_total_tokens
        page = self._info.page_tokens
        waiting = max(self._last.waiting, len(self.unstarted))
        yield GaugeMetricFamily("vllm:num_requests_running", "Sequences that are running", self._last.running)
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Sequences that wait for the engine", waiting)
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield GaugeMetricFamily(name, "Share of the KV cache that is held", self._last.held_tokens / capacity)
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache", labels=["block_size", "num_gpu_blocks"])
        config.add_metric([str(page), str(capacity // page)], 1)
        yield config

    def _counters(self) -> Iterator[Metric]:
        yield CounterMetricFamily("vllm:prompt_tokens", "Prompt tokens, cached or not", self._prompt_tokens)
        yield CounterMetricFamily("vllm:generation_tokens", "Tokens generated", self._generated_tokens)
        yield CounterMetricFamily("vllm:prefix_cache_queries", "Prompt tokens looked up", self._prompt_tokens)
        yield CounterMetricFamily("vllm:prefix_cache_hits", "Prompt tokens found in the cache", self._cached_tokens)
        yield CounterMetricFamily("vllm:num_preemptions", "Sequences that lost their cache", self._last.preemptions)
        finished = CounterMetricFamily("vllm:request_success", "Sequences that finished", labels=["finished_reason"])
        for reason, count in self._finished.items():
            finished.add_metric([reason], count)
        yield finished

    def _drafts(self) -> Iterator[Metric]:
        verified, accepted = self._last.drafts
        name = "vllm:spec_decode_num_"
        yield CounterMetricFamily(f"{name}drafts", "Rounds in which a sequence had drafts", sum(verified[:1]))
        yield CounterMetricFamily(f"{name}draft_tokens", "Drafts verified", sum(verified))
        yield CounterMetricFamily(f"{name}accepted_tokens", "Drafts accepted", sum(accepted))
        for what, counts in (("draft", verified), ("accepted", accepted)):
            family = CounterMetricFamily(f"{name}{what}_tokens_per_pos", "By place in the round", labels=["position"])
            for position, count in enumerate(counts):
                family.add_metric([str(position)], count)
            yield family
