"""The one decoder, for every Llama-like family."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.batch import AttentionBatch
from fp8.kv_cache import KvCache, page_bytes
from fp8.ops import ops_for
from fp8.product import Product
from fp8.reference import Norm
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.config import DecoderConfig
from fp8_server.model.projection import Dense, Projection, build_projection
from fp8_server.model.rope import rotary_table


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Projection
    qk_norms: tuple[Norm, Norm] | None
    kv_scales: tuple[Tensor, Tensor] | None
    window: int | None
    output: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


class Decoder:
    def __init__(
        self, config: DecoderConfig, weights: LoadedWeights, positions: int, backend: str, weight_only: bool
    ) -> None:
        self.config = config
        self._embeddings = weights.tensors["model.embed_tokens.weight"]
        self.device, self.dtype = self._embeddings.device, self._embeddings.dtype
        self._ops = ops_for(self.device)
        self._rotary = rotary_table(config, positions).to(self.device)

        def norm(name: str) -> Norm:
            return Norm(weights.tensors[f"{name}.weight"], config.norm_eps)

        def projection(name: str) -> Projection:
            return build_projection(weights.linears[name], self.dtype, backend, weight_only)

        def layer(name: str, window: int | None) -> Layer:
            attention = f"{name}.self_attn"
            scales = weights.kv_scales.get(attention)
            return Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                qkv=projection(f"{name}.qkv"),
                qk_norms=(norm(f"{attention}.q_norm"), norm(f"{attention}.k_norm")) if config.qk_norm else None,
                kv_scales=(scales.key, scales.value) if scales else None,
                window=window,
                output=projection(f"{name}.output"),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                gate_up=projection(f"{name}.gate_up"),
                down=projection(f"{name}.down"),
            )

        self.layers = [layer(f"model.layers.{index}", window) for index, window in enumerate(config.windows)]
        self._final_norm = norm("model.norm")
        self._head = projection("lm_head") if "lm_head" in weights.linears else Dense(self._embeddings, None)

    def forward(
        self, token_ids: Tensor, batch: AttentionBatch, caches: Sequence[KvCache], wanted: Tensor | None = None
    ) -> Tensor:
        """Append the tokens to the caches, and return the final hidden states of the `wanted` rows, or of all."""
        ops = self._ops
        residual = self._embeddings.index_select(0, token_ids)
        update: Product | None = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.add_norm(residual, update, layer.attention_norm, layer.qkv.rounding)
            queries = ops.rope_append(layer.qkv.multiply(x), self._rotary, layer.qk_norms, cache, batch)
            if wanted is None or layer is not self.layers[-1]:
                x = ops.attend(queries, cache, batch, layer.window, layer.output.rounding)
            elif len(wanted):
                # The last keys and values are cached, so nothing more depends on the other rows.
                attended = ops.attend(queries, cache, batch, layer.window, None)
                assert isinstance(attended, Tensor)
                x, residual = ops.quantize(attended[wanted], layer.output.rounding), residual[wanted]
            else:
                return residual[:0]
            x = ops.add_norm(residual, layer.output.multiply(x), layer.mlp_norm, layer.gate_up.rounding)
            update = layer.down.multiply(ops.swiglu(layer.gate_up.multiply(x), self.dtype, layer.down.rounding))
        hidden = ops.add_norm(residual, update, self._final_norm, None)
        assert isinstance(hidden, Tensor)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab]."""
        head, ops = self._head, self._ops
        if isinstance(head, Dense) and hidden.is_cuda and not torch.version.hip:
            return torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
        return ops.finish(head.multiply(ops.quantize(hidden, head.rounding)), torch.float32)

    def page_bytes(self, fp8: bool) -> int:
        """What one page of the KV cache takes, over all layers."""
        shape = (self.config.kv_heads, self.config.head_size, self.dtype)
        return sum(page_bytes(*shape, fp8=fp8, stored_scales=layer.kv_scales is not None) for layer in self.layers)

    def allocate_caches(self, pages: int, fp8: bool) -> list[KvCache]:
        shape = (pages, self.config.kv_heads, self.config.head_size, self.dtype, self.device)
        return [KvCache.allocate(*shape, fp8=fp8, stored_scales=layer.kv_scales) for layer in self.layers]
