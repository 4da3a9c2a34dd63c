"""Prometheus metrics, under TGI's names and under vLLM's."""

from collections.abc import Sequence

from fp8_server.api.http.metrics.tgi import TgiMetrics
from fp8_server.api.http.metrics.vllm import VllmMetrics
from fp8_server.api.http.settings import Settings
from fp8_server.engine.messages import StepReport
from fp8_server.engine.options import EngineInfo
from fp8_server.text.jobs import Choice


class Metrics:
    def __init__(self, info: EngineInfo, settings: Settings, max_input_tokens: int) -> None:
        labels = {"replica": settings.replica} if settings.replica else {}
        self.tgi = TgiMetrics(info, max_input_tokens, labels)
        self.vllm = VllmMetrics(info, labels | {"model_name": settings.model_name})

    def observe_success(self, timings: dict[str, float], choices: Sequence[Choice]) -> None:
        self.tgi.observe_success(timings, choices)
        self.vllm.observe_success(timings, choices)

    def observe_step(self, report: StepReport) -> None:
        self.tgi.observe_step(report)
        self.vllm.observe_step(report)

    def render(self) -> str:
        return self.tgi.render() + self.vllm.render()
