"""EAGLE-3, as its authors store it and as the speculators library does."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.base import Input
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import Wanted
from fp8_server.model.drafters.config import flattened, read_head, read_layer_ids
from fp8_server.model.drafters.head import ChainedHead, HeadPlan, normed

_TAPS = "eagle_aux_hidden_state_layer_ids"
_OWN_KEYS = (_TAPS, "eagle_config", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


@dataclass(frozen=True, slots=True)
class WideAttention(Attention):
    """Its input is an embedding and the features, side by side."""

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        return Attention.linears(self, 2 * hidden_size)[0], Attention.linears(self, hidden_size)[1]


class Eagle3Plan(HeadPlan):
    kind = "eagle3"
    redoes_last_row = True

    def __init__(self, checkpoint: Checkpoint, wanted: Wanted) -> None:
        config = flattened(checkpoint, "eagle_config")
        if not config.flag("use_aux_hidden_state", True):
            raise config.refuse("use_aux_hidden_state", "Only drafters that read several layers are supported.")
        layers = len(wanted.target.architecture.layers)
        self.taps = read_layer_ids(config, _TAPS) or (2, layers // 2, layers - 3)
        head = read_head(checkpoint, _OWN_KEYS, self.taps, wanted)
        if len(head.layers) != 1:
            raise CheckpointError(f"It has {len(head.layers)} layers. Only EAGLE-3 drafters with one are supported.")
        ((attention, mlp),) = head.layers
        wide = WideAttention(**{field.name: getattr(attention.block, field.name) for field in fields(Attention)})
        self.norms_all_taps = config.flag("norm_before_fc")
        self.norms_residual = config.flag("norm_before_residual")
        self.norms_output = config.flag("norm_output")
        norms = [(f"{head.prefix(0)}hidden_norm", head.hidden_size)]
        if self.norms_all_taps:
            norms.append(("input_norm", head.projected_size))
        if config.flag("fc_norm"):
            norms += [(f"fc_norm.{index}", head.projected_size // len(self.taps)) for index in range(len(self.taps))]
        self.feature_size = head.hidden_size
        self.lookahead = wanted.drafts
        head = replace(head, layers=((attention._replace(block=wide), mlp),), norms=tuple(norms))
        super().__init__(head, checkpoint, wanted)

    def load(self, target: Decoder, positions: int) -> "Eagle3":
        return Eagle3(self, target, positions)


class Eagle3(ChainedHead):
    def __init__(self, plan: Eagle3Plan, target: Decoder, positions: int) -> None:
        super().__init__(plan, target, positions)
        self.feeds_back_normed = plan.norms_output
        self._norms_residual = plan.norms_residual
        self._hidden_norm, *self._tap_norms = self.norms
        self._input_norm = self._tap_norms.pop(0) if plan.norms_all_taps else None

    def features_of(self, taps: list[Tensor]) -> Tensor:
        if self._input_norm:
            taps = [each.contiguous() for each in normed(torch.cat(taps, 1), self._input_norm).chunk(len(taps), 1)]
        return self.project(list(map(normed, taps, self._tap_norms)) or taps)

    def enter(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Input]:
        hidden = normed(features, self._hidden_norm)
        both = torch.cat((normed(embedded, self.branches[0].norm), hidden), 1)
        return hidden if self._norms_residual else features, Input(both, None, None)
