"""What the ranks of one model do together, on their devices. All of it can be recorded in a CUDA graph under NCCL."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Collectives:
    group: dist.ProcessGroup

    def add_up(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor

    def from_first(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0, self.group)
        return tensor
