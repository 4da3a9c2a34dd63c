"""A random delta net or Mamba-2, and the inputs of a few sequences."""

import torch

from fp8.numbers.product import Product
from fp8.ops.attention.batch import Span, upload
from fp8.ops.norms import Norm
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache, recurrent_tables
from fp8.ops.recurrent.weights import Columns, RecurrentWeights
from numerics import randn
from paged import room_for

SLOTS = 5


class Net:
    def __init__(self, device, key_heads, heads, key_size, value_size, by_key_head=False, width=4, longest=140):
        self.device, self.longest = device, longest
        self.state_shape = (heads, key_size, value_size)
        channels = 2 * key_heads * key_size + heads * value_size
        self.widths = (channels + heads * value_size, 2 * heads)
        columns = (Columns.by_key_head if by_key_head else Columns.by_kind)(key_heads, key_size, heads, value_size)
        rates = -torch.logspace(-4, 0.5, heads)  # From heads that remember thousands of tokens to those that forget.
        small = (randn(width, channels) / 2, rates, randn(heads, seed=1))
        self.weights = RecurrentWeights(*(tensor.to(device) for tensor in small), key_heads, columns)
        self.norm = Norm((1 + randn(value_size, seed=2) / 4).to(device), 1e-6)

    def poisoned_cache(self, dtype):
        states = torch.full((SLOTS, *self.state_shape), torch.nan, device=self.device)
        inputs = torch.full((SLOTS, *self.weights.convolution.shape), torch.nan, dtype=dtype, device=self.device)
        return RecurrentCache(states, inputs)

    def batch(self, step, padding=0):
        """And which of its rows are not padding."""
        spans = [Span(start, length, slots.to_numbers()) for _, start, length, slots in step]
        room = room_for(spans, padding)
        real = torch.arange(room.rows) < room.rows - padding
        return RecurrentBatch(spans, **upload(recurrent_tables(spans, room), self.device)), real

    def inputs(self, step, padding=0):
        """Both products, unfinished: in two parts, with row and column scales."""
        real = self.batch(step, padding)[1]
        products = []
        for width in self.widths:
            parts = torch.full((2, len(real), width), torch.nan)
            pieces = [randn(2, self.longest, width, seed=n)[:, start : start + count] for n, start, count, _ in step]
            parts[:, real] = torch.cat(pieces, 1)
            scales = (torch.full((len(real), 1), 0.5), 1 + randn(width, 1).abs())
            products.append(Product(*(tensor.to(self.device) for tensor in (parts, *scales))))
        return products


class MambaNet(Net):
    def __init__(self, device, key_heads, heads, key_size, value_size, width=4, longest=140, bias=True):
        super().__init__(device, key_heads, heads, key_size, value_size, width=width, longest=longest)
        channels = self.weights.convolution.shape[1]
        self.widths = (channels + heads * value_size + heads,)
        self.weights = self.weights._replace(
            columns=Columns.of_mamba(key_heads, key_size, heads, value_size),
            convolution_bias=(randn(channels, seed=3) / 2).to(device) if bias else None,
            skips=(4 * randn(heads, seed=4)).to(device),
        )
        self.norm = Norm((1 + randn(heads * value_size, seed=2) / 4).to(device), 1e-6)

    def inputs(self, step, padding=0):
        """One product holds the time steps too."""
        return super().inputs(step, padding) * 2
