"""The multi-token prediction head that Qwen3.5, GLM and DeepSeek store beside their layers."""

import re
from typing import NamedTuple

from torch import Tensor

from fp8_loaders.errors import CheckpointError
from fp8_server.model.blocks.base import Input
from fp8_server.model.blocks.state import KvState
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import Wanted
from fp8_server.model.drafters.head import ChainedHead, Head, HeadPlan, normed
from fp8_server.model.families import read_config
from fp8_server.model.planning import PlannedModel

_AS_IN_QWEN = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "layers.0.", "norm")
_AS_IN_DEEPSEEK = ("eh_proj", "enorm", "hnorm", "", "shared_head.norm")


class Names(NamedTuple):
    root: str  # The others come after it.
    projection: str
    embedding_norm: str
    hidden_norm: str
    layer: str
    final_norm: str


def find_mtp(target: PlannedModel) -> Names | None:
    """By its tensors, since exporters drop a head and leave it in the config. Of several layers, this is the first."""
    after_the_last = target.architecture.prefix(len(target.architecture.layers))
    known = Names("mtp.", *_AS_IN_QWEN), Names("model.mtp.", *_AS_IN_QWEN), Names(after_the_last, *_AS_IN_DEEPSEEK)
    return next((each for each in known if f"{each.root}{each.projection}.weight" in target.plan.skipped), None)


class MtpPlan(HeadPlan):
    kind = "mtp"
    redoes_last_row = True

    def __init__(self, names: Names, wanted: Wanted) -> None:
        checkpoint = wanted.target.plan.checkpoint
        model = read_config(checkpoint.config)  # The target's own blocks are optimized for its own tensors.
        size = model.hidden_size
        self.taps = (len(model.layers),)
        self.feature_size = size
        self.lookahead = wanted.drafts
        root = re.escape(names.root)
        unused = {
            rf"^(?!{root})|^{root}layers\.[1-9]": "it is not part of the first MTP layer",
            rf"^{root}(embed_tokens|shared_head\.head)\.": "it repeats the model's own",
        }
        # No config describes the layer. It is like one of those that attend, nearly always the last.
        attending = (layer for layer in reversed(model.layers) if isinstance(layer[0].block.state(), KvState))
        errors = []
        for layer in dict.fromkeys(attending):
            head = Head(
                model.vocab_size,
                size,
                model.context_length,
                (layer,),
                model.final_norm,
                logit_cap=model.logit_cap,
                final_norm_name=names.root + names.final_norm,
                renames=model.renames,
                unused=unused,
                prefixes=(names.root + names.layer,),
                projection=names.root + names.projection,
                projected_size=2 * size,
                norms=((names.root + names.embedding_norm, size), (names.root + names.hidden_norm, size)),
            )
            try:
                super().__init__(head, checkpoint, wanted)
                return
            except CheckpointError as error:
                errors.append(error)
        raise errors[0] if errors else CheckpointError("The model has no layer of attention for it to be like.")

    def load(self, target: Decoder, positions: int) -> "Mtp":
        return Mtp(self, target, positions)


class Mtp(ChainedHead):
    def features_of(self, taps: list[Tensor]) -> Tensor:
        return taps[0]

    def enter(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Input]:
        residual = self.project(list(map(normed, (embedded, features), self.norms)))
        return residual, Input(residual, None, self.branches[0].norm)
