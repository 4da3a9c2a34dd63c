"""The one decoder, for every Llama-like family."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import swiglu
from fp8.ops.attention import attend
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache, page_bytes
from fp8.ops.norms import Norm, add_norm
from fp8.ops.rope import rope_append
from fp8.ops.routing import route
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.config import DecoderConfig, ExpertsConfig
from fp8_server.model.layout import EMBEDDINGS
from fp8_server.model.projection import Dense, Execution, Projection, build_projection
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
    router: Projection | None
    experts: ExpertsConfig | None

    def before_attention(
        self, residual: Tensor, update: Product | None, rotary: Tensor, cache: KvCache, batch: AttentionBatch
    ) -> Tensor:
        """Add the previous layer's `update` to `residual`, cache the keys and values, and return the queries."""
        x = add_norm(residual, update, self.attention_norm, self.qkv.rounding)
        return rope_append(self.qkv.multiply(x), rotary, self.qk_norms, cache, batch)

    def after_attention(self, residual: Tensor, attended: Activations) -> Product:
        """Add attention's output to `residual`, and return the MLP's, which is still to be added."""
        update, routing = self.output.multiply(attended), None
        if self.router and self.experts:
            plain = add_norm(residual, update, self.mlp_norm, None)
            assert isinstance(plain, Tensor)
            scores = self.router.multiply(quantize(plain, self.router.rounding))
            routing = route(scores, self.experts.choices, self.experts.renormalize)
            x = quantize(plain, self.gate_up.rounding)
        else:
            x = add_norm(residual, update, self.mlp_norm, self.gate_up.rounding)
        gated = swiglu(self.gate_up.multiply(x, routing), residual.dtype, self.down.rounding)
        return self.down.multiply(gated, routing)


def build_layer(config: DecoderConfig, weights: LoadedWeights, index: int, how: Execution) -> Layer:
    """`weights` need hold no more than this layer."""
    layer = f"model.layers.{index}"

    def norm(name: str) -> Norm:
        return Norm(weights.tensors[f"{layer}.{name}.weight"], config.norm_eps)

    def projection(name: str) -> Projection:
        return build_projection(weights.linears[f"{layer}.{name}"], how, name)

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
        router=projection("router") if config.has_experts(index) else None,
        experts=config.experts,
    )


class Decoder:
    """One rank's part of a model. Only the first rank has the embeddings and the output layer."""

    def __init__(self, config: DecoderConfig, weights: LoadedWeights, positions: int, how: Execution) -> None:
        self.config = config
        self._final_norm = Norm(weights.tensors["model.norm.weight"], config.norm_eps)
        self.device, self.dtype = self._final_norm.weight.device, how.dtype
        self._ranks = how.ranks
        self._rotary = rotary_table(config, positions).to(self.device)
        self.layers = [build_layer(config, weights, index, how) for index in range(config.layers)]
        self._embeddings = weights.tensors.get(EMBEDDINGS)
        self._head: Projection | None = None if self._embeddings is None else Dense(self._embeddings, None, exact=True)
        if "lm_head" in weights.linears:
            self._head = build_projection(weights.linears["lm_head"], how, "lm_head")

    def forward(
        self, token_ids: Tensor, batch: AttentionBatch, caches: Sequence[KvCache], wanted: Tensor | None = None
    ) -> Tensor:
        """Append the tokens to the caches, and return the final hidden states of the `wanted` rows, or of all."""
        if self._embeddings is None:
            residual = torch.empty(token_ids.shape[0], self.config.hidden_size, dtype=self.dtype, device=self.device)
        else:
            residual = self._embeddings.index_select(0, token_ids)
        if self._ranks:
            self._ranks.from_first(residual)
        update: Product | None = None
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = layer.before_attention(residual, update, self._rotary, cache, batch)
            if wanted is None or layer is not self.layers[-1]:
                x = attend(queries, cache, batch, layer.window, layer.output.rounding)
            elif len(wanted):
                # The last keys and values are cached, so nothing more depends on the other rows.
                attended = attend(queries, cache, batch, layer.window, None)
                assert isinstance(attended, Tensor)
                x, residual = quantize(attended[wanted], layer.output.rounding), residual[wanted]
            else:
                return residual[:0]
            update = layer.after_attention(residual, x)
        hidden = add_norm(residual, update, self._final_norm, None)
        assert isinstance(hidden, Tensor)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab]."""
        head = self._head
        assert head is not None
        return finish(head.multiply(quantize(hidden, head.rounding)), torch.float32)

    def page_bytes(self, fp8: bool) -> int:
        """What one page of the KV cache takes, over all layers."""
        shape = (self.config.kv_heads, self.config.head_size, self.dtype)
        return sum(page_bytes(*shape, fp8=fp8, stored_scales=layer.kv_scales is not None) for layer in self.layers)

    def allocate_caches(self, pages: int, fp8: bool) -> list[KvCache]:
        shape = (pages, self.config.kv_heads, self.config.head_size, self.dtype, self.device)
        return [KvCache.allocate(*shape, fp8=fp8, stored_scales=layer.kv_scales) for layer in self.layers]
