"""Prometheus metrics under TGI's names, so that its dashboards and autoscalers go on working."""

import re
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Gauge, Histogram, Metric, generate_latest

from fp8_server.api.http.settings import Settings
from fp8_server.api.http.vllm_metrics import VllmMetrics
from fp8_server.engine.messages import StepReport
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


class Metrics:
    def __init__(self, info: EngineInfo, settings: Settings, max_input_tokens: int) -> None:
        self.vllm = VllmMetrics(info, settings.model_name)
        self._common_labels = {"replica": settings.replica} if settings.replica else {}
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
        self._step_seconds = [
            histogram(f"tgi_batch_{name}_duration", "Seconds per engine step", _SECONDS, "method")
            for name in ("inference", "forward")
        ]
        # A series that is absent until its first event makes rate() miss that event.
        for label in _FAILURE_LABELS.values():
            self._failures.labels(label)
        for metric in (self._steps, self._good_steps, self._bad_steps, *self._step_seconds):
            metric.labels("prefill")
            metric.labels("decode")

    def observe_success(self, timings: dict[str, float], choices: Sequence[Choice]) -> None:
        self._successes.inc()
        self.vllm.observe_success(timings["total"], timings["queue"], choices)
        for part, seconds in timings.items():
            self._timings[part].observe(seconds)
        for choice in choices:
            self._input_length.observe(len(choice.job.prompt))
            self._max_new_tokens.observe(choice.job.max_new_tokens)
            self._generated.observe(choice.generated)

    def count_failure(self, error_type: str) -> None:
        self._failures.labels(_FAILURE_LABELS[error_type]).inc()

    def observe_step(self, report: StepReport) -> None:
        self.vllm.observe_step(report)
        self._waiting.set(report.waiting)
        self._running.set(report.running)
        self._held.set(report.held_tokens)
        if report.started:
            self._next_size.observe(len(report.started))
        if report.method:
            self._steps.labels(report.method).inc()
            (self._bad_steps if report.failures else self._good_steps).labels(report.method).inc()
            for histogram in self._step_seconds:
                histogram.labels(report.method).observe(report.seconds)

    def collect(self) -> Iterator[Metric]:
        for family in (*self._registry.collect(), *self.vllm.collect()):
            family.samples = [each._replace(labels=each.labels | self._common_labels) for each in family.samples]
            yield family

    def render(self) -> str:
        text = re.sub(r"^(# \w+ )?\w+_created[ {].*\n", "", generate_latest(self).decode(), flags=re.M)
        for name in self._counter_names:
            text = text.replace(f"# TYPE {name} gauge", f"# TYPE {name} counter")
        return text

    def _counter(self, name: str, meaning: str, *labels: str) -> Gauge:
        # prometheus_client's own counters insist on a `_total` suffix, which TGI's names lack.
        self._counter_names.append(name)
        return self._gauge(name, meaning, *labels)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, registry=self._registry, buckets=bounds)


def _steps(limit: int) -> list[float]:
    return [limit * step / 100 for step in range(1, 101)]
