"""Runs a model over text with one layer in memory at a time, and shows an observer what flows through it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.numbers.rows import finish, quantize
from fp8.ops.attention import attend
from fp8.ops.attention.batch import AttentionBatch, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.twin import read_context
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_server.model.config import DecoderConfig
from fp8_server.model.decoder import build_layer
from fp8_server.model.projection import Execution, Projection
from fp8_server.model.rope import rotary_table


class Observer(Protocol):
    """Called once for each window. Names are those of the model's layout."""

    def see_product(self, group: str, x: Tensor, result: Product, routing: Routing | None) -> None: ...

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        """[kv_heads, tokens, size], as a cache is given them: keys are normalized and rotated."""


def layer_plan(plan: LoadPlan, index: int) -> LoadPlan:
    """The part of `plan` that loads one decoder layer."""

    def within(named: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name.startswith(f"model.layers.{index}.")}

    return replace(plan, linears=within(plan.linears), tensors=within(plan.tensors), kv_scales=within(plan.kv_scales))


class LayerwiseRun:
    """Holds every window's hidden states between layers. Call `advance` for each layer in order, in `running_on`."""

    def __init__(
        self,
        plan: LoadPlan,
        config: DecoderConfig,
        windows: Sequence[list[int]],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._plan, self._config, self._device, self._dtype = plan, config, device, dtype
        embeddings = read_tensor(plan.checkpoint.files, plan.tensors["model.embed_tokens.weight"])
        self._residuals = [embeddings[torch.tensor(ids)].to(device, dtype) for ids in windows]
        longest = max(map(len, windows))
        self._rotary = rotary_table(config, longest).to(device)
        self._pages = array("i", range(-(-longest // PAGE_SIZE)))
        self._cache = KvCache.allocate(len(self._pages), config.kv_heads, config.head_size, dtype, device)

    def advance(self, index: int, observer: Observer) -> None:
        cache, prefix = self._cache, f"model.layers.{index}."
        weights = load_weights(layer_plan(self._plan, index), self._device, self._dtype)
        layer = build_layer(self._config, weights, index, Execution(self._dtype))
        fields = [group.removeprefix(prefix) for group in weights.linears]
        taps: dict[str, Any] = {field: _Tap(prefix + field, getattr(layer, field), observer) for field in fields}
        layer = replace(layer, **taps)
        for residual in self._residuals:
            spans = [Span(0, len(residual), self._pages)]
            batch = AttentionBatch(spans, **upload(attention_tables(spans, 0, cache.kv_heads), self._device))
            queries = layer.before_attention(residual, None, self._rotary, cache, batch)
            observer.see_cache(f"{prefix}self_attn", *read_context(cache, spans[0]))
            update = layer.after_attention(residual, attend(queries, cache, batch, layer.window, None))
            residual += finish(update, torch.float32)


@dataclass(slots=True, eq=False)
class _Tap:
    """A projection that asks for its input unrounded, so that the observer sees it so."""

    group: str
    inner: Projection
    observer: Observer
    rounding: Rounding | None = None

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        assert isinstance(x, Tensor)
        result = self.inner.multiply(quantize(x, self.inner.rounding), routing)
        self.observer.see_product(self.group, x, result, routing)
        return result
