"""The end of a model: its last norm and its output layer."""

import torch
from torch import Tensor

from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import soft_cap
from fp8.ops.screening import MOST_ROWS, Screen
from fp8_loaders.weights import LinearWeights
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.projection import Dense, Projection, build_projection
from fp8_server.model.blocks.weights import Role


class Head:
    """Only the first rank has the output layer."""

    def __init__(self, architecture: Architecture, builder: Builder) -> None:
        self.norm = architecture.final_norm.build(architecture.final_norm_module, builder)
        self._cap = architecture.logit_cap
        self.output: Projection | None = None
        self.screen: Screen | None = None
        if architecture.head in builder.weights.linears:
            self.output = builder.projection(architecture.head_group)
        elif architecture.embeddings in builder.weights.tensors:
            tied = LinearWeights(builder.weights.tensors[architecture.embeddings])
            self.output = build_projection([tied], builder.execution, Role.LOGITS)

    @property
    def screenable(self) -> Tensor | None:
        """The output layer's weight, if a `Screen` can stand in for it."""
        return self.output.weight if isinstance(self.output, Dense) and self.output.bias is None else None

    def usable_screen(self, rows: int) -> Screen | None:
        """Its scores are good only for finding each row's best token, whose order a soft cap keeps."""
        return self.screen if rows <= MOST_ROWS else None

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab], from normalized hidden states."""
        assert self.output is not None
        product = self.output.multiply(quantize(hidden, self.output.rounding))
        return soft_cap(product, self._cap.gain, self._cap.cap) if self._cap else finish(product, torch.float32)
