"""DFlash, which drafts all its tokens in one pass, as its authors store it and as the speculators library does."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from fp8.numbers.rounding import real_values
from fp8.ops.norms import add_norm
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.settings import Settings
from fp8_server.model.architecture import SoftCap
from fp8_server.model.blocks.base import Input
from fp8_server.model.blocks.state import PageKind, StepState
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import Pass, Round, Wanted
from fp8_server.model.drafters.config import flattened, read_head, read_layer_ids
from fp8_server.model.drafters.head import HeadModule, HeadPlan, append, normed

_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
_OWN_KEYS = ("dflash_config", "block_size", "target_layer_ids", "num_target_layers", "is_causal", *_SCALES)


class DflashPlan(HeadPlan):
    kind = "dflash"

    def __init__(self, checkpoint: Checkpoint, wanted: Wanted) -> None:
        config = flattened(checkpoint, "dflash_config")
        # One format numbers the layers whose inputs are read, and the other those whose outputs are.
        self.taps = read_layer_ids(config, "aux_hidden_state_layer_ids") or tuple(n + 1 for n in _outputs(config))
        head = read_head(checkpoint, _OWN_KEYS, self.taps, wanted, "qwen3")  # Some configs name the target's family.
        if wanted.drafts >= (trained := config.count("block_size", 16, least=2)):
            raise CheckpointError(f"It drafts at most {trained - 1} tokens. Lower --speculate.")
        if config.flag("sample_from_anchor"):
            raise config.refuse("sample_from_anchor", "Only drafters that predict at their masks are supported.")
        has_windows = any(state.kind != PageKind(None) for state in head.states().values())
        if has_windows and (config.flag("sliding_window_non_causal") or not config.flag("is_causal", True)):
            raise CheckpointError("Its sliding windows see later tokens too, which is not supported.")
        self.both_ways = not config.flag("is_causal")
        self.mask_token = config.count("mask_token_id", least=0, most=wanted.target.architecture.vocab_size - 1)
        self.embedding_scale = config.number("input_embedding_scale", 1.0)
        self.logit_gain = config.number("output_multiplier", 1.0)
        cap = None
        if config.get("final_logit_softcapping"):
            cap = SoftCap(config.number("final_logit_softcapping"), self.logit_gain)
            self.logit_gain = 1.0
        self.block = self.lookahead = wanted.drafts + 1
        super().__init__(replace(head, norms=(("hidden_norm", head.hidden_size),), logit_cap=cap), checkpoint, wanted)

    def load(self, target: Decoder, positions: int) -> "Dflash":
        return Dflash(self, target, positions)


class Dflash(HeadModule):
    """Its caches hold projections of the target's states. A block's own keys follow, until `observe` gets there."""

    def __init__(self, plan: DflashPlan, target: Decoder, positions: int) -> None:
        super().__init__(plan, target, positions)
        self._plan = plan

    def observe(self, rows: Pass, step: StepState) -> None:
        context = Input(normed(self.project(rows.taps), self.norms[0]), None, None)
        for attention in self.branches[::2]:
            append(attention.module, context, step)

    def draft(self, start: Round, count: int) -> list[Tensor]:
        plan = self._plan
        step = start.step(1, plan.both_ways)
        tokens = pad(start.tokens[:, None], (0, plan.block - 1), value=plan.mask_token)
        residual = self.embeddings.index_select(0, tokens.flatten())
        if plan.embedding_scale != 1:
            residual *= plan.embedding_scale
        update = None
        for branch in self.branches:
            update = branch.forward(residual, update, step)
        hidden = real_values(add_norm(residual, update, self.final_norm, None)).unflatten(0, (-1, plan.block))
        logits = self.output.logits(hidden[:, 1 : 1 + count].transpose(0, 1).flatten(0, 1).contiguous())
        if plan.logit_gain != 1:
            logits *= plan.logit_gain
        return [start.draw(each, index) for index, each in enumerate(logits.chunk(count))]


def _outputs(config: Settings) -> tuple[int, ...]:
    """Unless they are listed, one for each of its own layers, spread evenly."""
    if listed := read_layer_ids(config, "target_layer_ids"):
        return listed
    layers, own = config.count("num_target_layers"), config.count("num_hidden_layers", most=4096)
    return (layers // 2,) if own == 1 else tuple(round(1 + index * (layers - 4) / (own - 1)) for index in range(own))
