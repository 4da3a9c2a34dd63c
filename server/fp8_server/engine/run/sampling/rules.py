"""Each row's sampling settings, as one table on the device."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8_server.engine.messages import Sampling

# Dividing logits by anything outside this range would overflow float32 or erase them.
LEAST_TEMPERATURE = 1e-6
MOST_TEMPERATURE = 1e30
# What a draw yields in place of a token.
NOT_FINITE = -1
NOTHING_LEFT = -2


class Column(IntEnum):
    """Seven of float32, then integers. A greedy row has temperature 1, no truncation and no noise."""

    TEMPERATURE = 0
    MIN_P_GAP = 1  # How far below the best score min-p cuts.
    TOP_K = 2  # 0 is off. A float, like the weights that it is compared with.
    TOP_P = 3
    TYPICAL_P = 4
    FLOOR = 5  # Truncation changes no score. It writes down the range of those that stay.
    CEILING = 6
    SAMPLES = 7
    SEED_LOW = 8
    SEED_HIGH = 9
    DRAW = 10
    MASK = 11  # The word at which its mask begins, or -1.
    ALTERNATIVES = 12  # -1 if it wants no logprobs.
    RAW = 13  # Whether its logprobs ignore the mask, the temperature and the range.


_ROW = struct.Struct("=7f4I3i")


class Row(NamedTuple):
    """One draw. Its noise depends on the seed and its number alone, so neighbours and preemption cannot change it."""

    sampling: Sampling
    draw_number: int = 0
    alternatives: int | None = None


class Masks(NamedTuple):
    """The tokens that some rows may draw: token t, if bit t % 32 of word t // 32 is set."""

    rows: list[int]
    words: Tensor  # int32 [len(rows), at least vocab / 32], on the host. Never written again, as it is copied later.


class Rules(NamedTuple):
    table: Tensor  # int32 [rows, len(Column)]
    masks: Tensor  # int32. Any tensor serves if no row has a mask.

    @classmethod
    def of(cls, rows: Sequence[Row], masks: Masks | None, vocab_size: int, device: torch.device) -> Self:
        table = table_of(rows, vocab_size)
        if masks is not None:
            table[masks.rows, Column.MASK] = np.arange(len(masks.rows)) * masks.words.shape[1]
        sent = upload({"table": table}, device)["table"]
        return cls(sent, sent if masks is None else masks.words.to(device, non_blocking=True))

    def floats(self, column: Column) -> Tensor:
        return self.table.view(torch.float32)[:, column]


def table_of(rows: Sequence[Row], vocab_size: int) -> np.ndarray:
    packed = bytearray().join([_pack(row, vocab_size) for row in rows])
    return np.frombuffer(packed, np.int32).reshape(len(rows), len(Column))


def _pack(row: Row, vocab_size: int) -> bytes:
    sampling, draw_number, alternatives = row
    shaping: tuple[float, ...] = (1, math.inf, 0, 1, 1)
    if samples := sampling.temperature > 0:
        temperature = min(max(sampling.temperature, LEAST_TEMPERATURE), MOST_TEMPERATURE)
        gap = -temperature * math.log(sampling.min_p) if sampling.min_p > 0 else math.inf
        top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
        shaping = (temperature, gap, top_k, sampling.top_p, sampling.typical_p)
    noise = (samples, sampling.seed & 0xFFFFFFFF, sampling.seed >> 32, draw_number)
    listed = -1 if alternatives is None else min(alternatives, vocab_size)
    return _ROW.pack(*shaping, -math.inf, math.inf, *noise, -1, listed, sampling.raw_logprobs)
