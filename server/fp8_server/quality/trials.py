"""The KL of a model in which only some groups are FP8, measured with one layer in memory at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8.numbers.rounding import real_values
from fp8.ops.norms import add_norm
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.progress import Track
from fp8_loaders.weights import LoadedWeights
from fp8_server.engine.run.runner import running_on
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.head import Head
from fp8_server.model.planning import PlannedModel
from fp8_server.quality.divergence import Divergence
from fp8_server.quality.layerwise import LayerwiseRun, layer_plan, narrowed

# Groups are ranked on one window in this many, since each group's effect is followed to the end of the model.
_RANKING_STRIDE = 8
# One group's noise is less than what 16-bit arithmetic adds in the later layers. So it is magnified, and KL grows with
# the square of that.
_MAGNIFICATION = 8


class Trials:
    """`draft` is `source` with every group in FP8 that may be."""

    def __init__(
        self,
        source: PlannedModel,
        draft: PlannedModel,
        windows: Sequence[list[int]],
        execution: Execution,
        track: Track,
    ) -> None:
        self._source = source
        self._draft = draft
        self._windows = windows
        self._execution = execution
        self._track = track
        self._layers = range(len(source.architecture.layers))
        with running_on(execution.device):
            run = LayerwiseRun(source, windows, execution)
            for index in track(self._layers, "Reference"):
                run.go_through(run.build(index, self._load(layer_plan(source, index))))
        self._reference = run.residuals

    def mean_kl(self, kept: Collection[str], label: str) -> float:
        """As the draft would be served, with the `kept` groups as they are in the source."""
        with running_on(self._execution.device):
            run = LayerwiseRun(self._draft, self._windows, self._execution)
            for index in self._track(self._layers, label):
                weights = self._load(narrowed(layer_plan(self._draft, index), lambda name: name not in kept))
                weights.linears.update(self._load(narrowed(layer_plan(self._source, index), kept.__contains__)).linears)
                run.go_through(run.build(index, weights, fp8_cache=bool(self._draft.plan.kv_scales)))
                del weights  # Before the next are loaded.
            return self._divergences([run.residuals], self._reference, self._windows)[0]

    def own_kls(self, units: Sequence[tuple[str, ...]]) -> list[float]:
        """An estimate for each unit, which is some groups of one layer, of the KL if it alone were FP8."""
        windows = self._windows[::_RANKING_STRIDE]
        with running_on(self._execution.device):
            exact = LayerwiseRun(self._source, windows, self._execution)
            noisy: dict[tuple[str, ...], LayerwiseRun] = {}
            for index in self._track(self._layers, "Ranking"):
                self._advance_all(index, exact, noisy, units)
            found = self._divergences([noisy[unit].residuals for unit in units], exact.residuals, windows)
        return [kl / _MAGNIFICATION**2 for kl in found]

    def _advance_all(
        self,
        index: int,
        exact: LayerwiseRun,
        noisy: dict[tuple[str, ...], LayerwiseRun],
        units: Sequence[tuple[str, ...]],
    ) -> None:
        """Take every run through one layer, and add a run to `noisy` for each of that layer's units."""
        weights = self._load(layer_plan(self._source, index))
        forks = {unit: exact.fork() for unit in units if unit[0] in weights.linears}
        layer = exact.build(index, weights)
        for run in (exact, *noisy.values()):
            run.go_through(layer)
        for unit, run in forks.items():
            rounded = self._load(narrowed(self._draft.plan, unit.__contains__))
            run.go_through(run.build(index, replace(weights, linears=weights.linears | rounded.linears)))
            for residual, without_noise in zip(run.residuals, exact.residuals, strict=True):
                residual.lerp_(without_noise, 1 - _MAGNIFICATION)
        noisy |= forks

    def _divergences(
        self, runs: Sequence[list[Tensor]], reference: list[Tensor], windows: Sequence[list[int]]
    ) -> list[float]:
        """The mean KL of each run's last residuals from the reference's."""
        architecture = self._source.architecture
        names = {f"{architecture.final_norm_module}.weight"}
        names.add(architecture.embeddings if architecture.tied_embeddings else architecture.head)
        weights = self._load(narrowed(self._source.plan, names.__contains__))
        head = Head(architecture, Builder(weights, self._execution, architecture.hidden_size, 0))

        def logits(residual: Tensor) -> Tensor:
            return head.logits(real_values(add_norm(residual[:-1], None, head.norm, None)))

        divergences = [Divergence(self._execution.device) for _ in runs]
        for place, ids in enumerate(windows):
            wanted = logits(reference[place])
            for divergence, residuals in zip(divergences, runs, strict=True):
                divergence.add(logits(residuals[place]), wanted, torch.tensor(ids[1:]))
        found = [divergence.figures()["mean_kl"] for divergence in divergences]
        if not torch.tensor(found).isfinite().all():
            raise ValueError(
                f"{self._source.plan.checkpoint.name} gives scores that are not finite on this text. Check its "
                "weights; if it overflows in float16, use --device cpu, which computes in float32."
            )
        return found

    def _load(self, plan: LoadPlan) -> LoadedWeights:
        return load_weights(plan, self._execution.device, self._execution.dtype)
