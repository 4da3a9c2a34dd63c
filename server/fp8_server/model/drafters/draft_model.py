"""A smaller model with the same vocabulary, run once for each draft."""

from torch import Tensor

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.load import load_weights
from fp8_server.model.blocks.state import KvState, State, StepState
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import DrafterPlan, Pass, Round, Wanted
from fp8_server.model.drafters.head import on_one_rank, require_same_vocabulary
from fp8_server.model.drafters.output import OutputLayer, rounded_copy
from fp8_server.model.planning import plan_model


class DraftModelPlan(DrafterPlan):
    kind = "draft_model"

    def __init__(self, checkpoint: Checkpoint, wanted: Wanted) -> None:
        self._model = plan_model(checkpoint, "fp8" if wanted.rounded else None)
        self._rounded = wanted.rounded
        self.weights = self._model.plan
        self.lookahead = wanted.drafts
        require_same_vocabulary(self._model.architecture, wanted)
        if any(type(state) is not KvState for state in self.states().values()):
            raise CheckpointError(
                "A draft model cannot have recurrent layers or latent attention. Use another drafter."
            )

    def states(self) -> dict[str, State]:
        return self._model.architecture.states()

    def load(self, target: Decoder, positions: int) -> "DraftModel":
        execution = on_one_rank(target.execution)
        weights = load_weights(self._model.plan, execution.device, execution.dtype)
        return DraftModel(Decoder(self._model.architecture, weights, positions, execution), self._rounded)


class DraftModel:
    def __init__(self, decoder: Decoder, rounded: bool) -> None:
        assert decoder.head.output is not None
        if rounded:
            decoder.head.output = rounded_copy(decoder.head.output, decoder.execution)
        self._decoder = decoder
        self._output = OutputLayer(decoder.head.output, decoder.architecture.logit_cap)

    def observe(self, rows: Pass, step: StepState) -> None:
        self._decoder.forward(rows.tokens, step, wanted=rows.tokens[:0])

    def draft(self, start: Round, count: int) -> list[Tensor]:
        tokens = [start.tokens]
        for index in range(count):
            hidden = self._decoder.forward(tokens[-1], start.step(index + 1))
            tokens.append(start.draw(self._output.logits(hidden), index))
        return tokens[1:]
