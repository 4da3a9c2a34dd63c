"""Prometheus metrics under TGI's names, so that its dashboards and autoscalers go on working."""

from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge

from fp8_server.api.http.metrics.exposition import Histogram, render, render_histograms
from fp8_server.engine.messages import StepMethod, StepReport
from fp8_server.engine.options import EngineInfo
from fp8_server.text.jobs import Choice

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_FAILURE_LABELS = {
    "validation": "validation",
    "tool_error": "validation",
    "template_error": "template",
    "overloaded": "overloaded",
    "generation": "generation",
    "incomplete_generation": "incomplete",
    "healthcheck": "incomplete",
    "dropped": "dropped",
}


class TgiMetrics:
    def __init__(self, info: EngineInfo, max_input_tokens: int, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self._histograms: list[Histogram] = []
        self._registry = CollectorRegistry()
        self._counter_names: list[str] = []
        counter = self._counter
        gauge = self._gauge
        histogram = self._histogram

        self.requests = counter("tgi_request_count", "Generation requests received")
        self._successes = counter("tgi_request_success", "Requests answered in full")
        self._failures = counter("tgi_request_failure", "Requests that ended in an error", "err")
        self._timings = {
            "total": histogram("tgi_request_duration", "Seconds from arrival to the last token"),
            "validation": histogram("tgi_request_validation_duration", "Seconds of checking and tokenizing"),
            "queue": histogram("tgi_request_queue_duration", "Seconds of waiting for the first step"),
            "inference": histogram("tgi_request_inference_duration", "Seconds from the first step to the last"),
            "per_token": histogram("tgi_request_mean_time_per_token_duration", "Seconds of inference per token"),
        }
        self._input_length = histogram("tgi_request_input_length", "Prompt tokens", _steps(max_input_tokens))
        self._generated = histogram("tgi_request_generated_tokens", "Tokens generated", _steps(info.max_total_tokens))
        self._max_new_tokens = histogram("tgi_request_max_new_tokens", "Tokens allowed", _steps(info.max_total_tokens))

        self._waiting = gauge("tgi_queue_size", "Sequences that wait for the engine")
        self._running = gauge("tgi_batch_current_size", "Sequences that are running")
        self._held = gauge("tgi_batch_current_max_tokens", "Cache capacity that running sequences hold")
        gauge("tgi_batch_max_total_tokens", "Capacity of the KV cache").set(info.max_batch_total_tokens)
        self._next_size = histogram("tgi_batch_next_size", "Sequences that joined the batch together", range(1, 1025))
        self._steps = counter("tgi_batch_inference_count", "Engine steps", "method")
        self._good_steps = counter("tgi_batch_inference_success", "Engine steps in which nothing failed", "method")
        self._bad_steps = counter("tgi_batch_inference_failure", "Engine steps in which a sequence failed", "method")
        self._step_seconds = {
            method: [
                histogram(f"tgi_batch_{name}_duration", "Seconds per engine step", method=method.value)
                for name in ("inference", "forward")
            ]
            for method in StepMethod
        }
        # A series that is absent until its first event makes rate() miss that event.
        for label in _FAILURE_LABELS.values():
            self._failures.labels(label)
        for metric in (self._steps, self._good_steps, self._bad_steps):
            metric.labels("prefill")
            metric.labels("decode")

    def observe_success(self, timings: dict[str, float], choices: Sequence[Choice]) -> None:
        self._successes.inc()
        for part, seconds in timings.items():
            self._timings[part].observe(seconds)
        for choice in choices:
            self._input_length.observe(len(choice.job.prompt))
            self._max_new_tokens.observe(choice.job.max_new_tokens)
            self._generated.observe(choice.generated)

    def count_failure(self, error_type: str) -> None:
        self._failures.labels(_FAILURE_LABELS[error_type]).inc()

    def observe_step(self, report: StepReport) -> None:
        self._waiting.set(report.waiting)
        self._running.set(report.running)
        self._held.set(report.held_tokens)
        if report.started:
            self._next_size.observe(len(report.started))
        if report.method:
            self._steps.labels(report.method).inc()
            (self._bad_steps if report.failures else self._good_steps).labels(report.method).inc()
            for histogram in self._step_seconds[report.method]:
                histogram.observe(report.seconds)

    def render(self) -> str:
        text = render(self._registry.collect(), self._labels)
        for name in self._counter_names:
            text = text.replace(f"# TYPE {name} gauge", f"# TYPE {name} counter")
        return text + render_histograms(self._histograms)

    def _counter(self, name: str, meaning: str, *labels: str) -> Gauge:
        # prometheus_client's own counters insist on a `_total` suffix, which TGI's names lack.
        self._counter_names.append(name)
        return self._gauge(name, meaning, *labels)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS, **labels: str) -> Histogram:
        self._histograms.append(Histogram(name, meaning, bounds, {**labels, **self._labels}))
        return self._histograms[-1]


def _steps(limit: int) -> list[float]:
    return [limit * step / 100 for step in range(1, 101)]
