"""The absmax history from which the delayed recipe takes its scales."""

from collections.abc import Callable
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor, nn

from fp8.training.state import STATE_VERSION, keep_dtype, require_known_version

LENGTH = 32
# How far each role may outgrow its history before it saturates. e5m2 has range to spare.
HEADROOM = (2.0, 2.0, 16.0)


class Role(IntEnum):
    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2


class History(nn.Module):
    """A layer's maxima over its last passes. A pass ends at the first new forward after a backward.

    Scales change only then, so a forward that activation checkpointing repeats is rounded as it was at first.
    """

    past: Tensor  # [roles, LENGTH], a ring.
    seen: Tensor  # [roles, 1, 1]: this pass's maxima, which the casts record.
    expected: Tensor  # [roles, 1, 1]: the maxima that this pass's scales allow for.
    headroom: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        headroom = torch.tensor(HEADROOM, dtype=torch.float32, device=device).view(-1, 1, 1)
        self.register_buffer("past", headroom.new_zeros(len(Role), LENGTH))
        self.register_buffer("seen", torch.zeros_like(headroom))
        self.register_buffer("expected", torch.zeros_like(headroom))
        self.register_buffer("headroom", headroom, persistent=False)
        self.passes = 0
        self.backward_ran = False

    def begin_forward(self) -> None:
        recomputing = torch._C._current_graph_task_id() != -1
        if self.backward_ran and not recomputing:
            # One overflow must not spoil the scales of all the passes that remember it.
            self.past[:, self.passes % LENGTH] = self.seen.nan_to_num(0.0, 0.0).flatten()
            torch.mul(self.past.amax(1).view(-1, 1, 1), self.headroom, out=self.expected)
            self.seen.zero_()
            self.passes += 1
            self.backward_ran = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([STATE_VERSION, self.passes, self.backward_ran])

    def set_extra_state(self, state: Tensor) -> None:
        require_known_version(int(state[0]), "history")
        self.passes = int(state[1])
        self.backward_ran = bool(state[2])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keep_dtype(fn, self.buffers()), recurse)
