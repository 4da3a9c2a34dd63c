"""Each row's sampling settings, as tensors."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8_server.engine.messages import Sampling

# Dividing logits by anything outside this range would overflow float32 or erase them.
TEMPERATURES = (1e-6, 1e30)


class Rules(NamedTuple):
    """One entry per row. A greedy row has temperature 1, no truncation and no noise."""

    temperature: Tensor
    top_k: Tensor  # float32, like the weights that it is compared with. 0 is off.
    top_p: Tensor
    typical_p: Tensor
    noise: Tensor  # int32 [rows, 4]: whether it samples, the seed's two halves, and the draw's number.

    @classmethod
    def of(cls, settings: list[Sampling], draw_numbers: list[int], vocab_size: int, device: torch.device) -> Self:
        """A draw depends on its seed and its number alone, so neighbours and preemption cannot change it."""
        numbers = np.array(
            [
                (s.temperature, s.top_k if s.top_k < vocab_size else 0, s.top_p, s.typical_p)
                if s.temperature
                else (1, 0, 1, 1)
                for s in settings
            ],
            np.float64,
        )
        numbers[:, 0] = numbers[:, 0].clip(*TEMPERATURES)
        draws = zip(settings, draw_numbers, strict=True)
        noise = np.array([(s.temperature > 0, s.seed & 0xFFFFFFFF, s.seed >> 32, n) for s, n in draws], np.uint32)
        floats = dict(zip(cls._fields, numbers.T.astype(np.float32, order="C").view(np.int32), strict=False))
        sent = upload(floats | {"noise": noise.view(np.int32)}, device)
        return cls(**{name: table if name == "noise" else table.view(torch.float32) for name, table in sent.items()})
