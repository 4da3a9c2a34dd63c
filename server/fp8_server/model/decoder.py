"""The one decoder, for every Llama-like family."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.batch import AttentionBatch
from fp8.kv_cache import KvCache, page_bytes
from fp8.ops import Ops, ops_for
from fp8.product import Product
from fp8.reference import Norm
from fp8.rounding import Activations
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

    def before_attention(
        self, ops: Ops, residual: Tensor, update: Product | None, rotary: Tensor, cache: KvCache, batch: AttentionBatch
    ) -> Tensor:
        """Add the previous layer's `update` to `residual`, cache the keys and values, and return the queries."""
        x = ops.add_norm(residual, update, self.attention_norm, self.qkv.rounding)
        return ops.rope_append(self.qkv.multiply(x), rotary, self.qk_norms, cache, batch)

    def after_attention(self, ops: Ops, residual: Tensor, attended: Activations) -> Product:
        """Add attention's output to `residual`, and return the MLP's, which is still to be added."""
        x = ops.add_norm(residual, self.output.multiply(attended), self.mlp_norm, self.gate_up.rounding)
        return self.down.multiply(ops.swiglu(self.gate_up.multiply(x), residual.dtype, self.down.rounding))


def build_layer(
    config: DecoderConfig, weights: LoadedWeights, index: int, dtype: torch.dtype, backend: str, weight_only: bool
) -> Layer:
    """`weights` need hold no more than this layer."""
    layer = f"model.layers.{index}"

    def norm(name: str) -> Norm:
        return Norm(weights.tensors[f"{layer}.{name}.weight"], config.norm_eps)

    def projection(name: str) -> Projection:
        return build_projection(weights.linears[f"{layer}.{name}"], dtype, backend, weight_only)

    scales = weights.kv_scales.get(f"{layer}.self_attn")
    return Layer(
        attention_norm=norm("input_layernorm"),
        qkv=projection("qkv"),
        qk_norms=(norm("self_attn.q_norm"), norm("self_attn.k_norm")) if config.qk_norm else None,
        kv_scales=(scales.key, scales.value) if scales else None,
        window=config.windows[index],
        output=projection("output"),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=projection("gate_up"),
        down=projection("down"),
    )


class Decoder:
    def __init__(
        self, config: DecoderConfig, weights: LoadedWeights, positions: int, backend: str, weight_only: bool
    ) -> None:
        self.config = config
        self._embeddings = weights.tensors["model.embed_tokens.weight"]
        self.device, self.dtype = self._embeddings.device, self._embeddings.dtype
        self._ops = ops_for(self.device)
        self._rotary = rotary_table(config, positions).to(self.device)
        self.layers = [
            build_layer(config, weights, index, self.dtype, backend, weight_only) for index in range(config.layers)
        ]
        self._final_norm = Norm(weights.tensors["model.norm.weight"], config.norm_eps)
        self._head: Projection = Dense(self._embeddings, None)
        if "lm_head" in weights.linears:
            self._head = build_projection(weights.linears["lm_head"], self.dtype, backend, weight_only)

    def forward(
        self, token_ids: Tensor, batch: AttentionBatch, caches: Sequence[KvCache], wanted: Tensor | None = None
    ) -> Tensor:
        """Append the tokens to the caches, and return the final hidden states of the `wanted` rows, or of all."""
        ops = self._ops
        residual = self._embeddings.index_select(0, token_ids)
        update: Product | None = None
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = layer.before_attention(ops, residual, update, self._rotary, cache, batch)
            if wanted is None or layer is not self.layers[-1]:
                x = ops.attend(queries, cache, batch, layer.window, layer.output.rounding)
            elif len(wanted):
                # The last keys and values are cached, so nothing more depends on the other rows.
                attended = ops.attend(queries, cache, batch, layer.window, None)
                assert isinstance(attended, Tensor)
                x, residual = ops.quantize(attended[wanted], layer.output.rounding), residual[wanted]
            else:
                return residual[:0]
            update = layer.after_attention(ops, residual, x)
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
