"""Llama-Nemotron (DeciLM): Llama with each layer's blocks narrowed or removed by an architecture search."""

import math
from collections.abc import Iterator

from fp8_server.model.architecture import Architecture, Branch
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.families.reading.common import (
    decoder,
    each_layer,
    overridden,
    read_attention,
    read_norm,
    require_silu,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig

_INNER_MULTIPLE = 256


def nemotron_nas(config: ModelConfig) -> Architecture:
    require_silu(config)
    stated = {str(index): each for index, each in enumerate(each_layer(config, "block_configs", ()))}
    blocks = ModelConfig(stated, f"{config.where}block_configs.", config.problems)
    layers = [tuple(_branches(config, blocks.section(index))) for index in stated]
    attends = any(branch.block.mixes_tokens for layer in layers for branch in layer)
    config.require(attends, "block_configs", "At least one layer must have attention.")
    return decoder(config, layers, read_norm(config))


def _branches(config: ModelConfig, layer: ModelConfig) -> Iterator[Branch]:
    if group := _size(layer.section("attention"), "n_heads_in_group"):
        kv_heads = config.count("num_attention_heads") / group
        attention = with_biases(config, read_attention(overridden(config, num_key_value_heads=kv_heads)))
        yield Branch("input_layernorm", read_norm(config), attention)
    if multiplier := _size(layer.section("ffn"), "ffn_mult"):
        inner_size = math.floor(2 * multiplier * config.count("hidden_size") / 3)
        mlp = Mlp(inner_size + -inner_size % _INNER_MULTIPLE, bias=config.flag("mlp_bias"))
        yield Branch("post_attention_layernorm", read_norm(config), mlp)


def _size(block: ModelConfig, key: str) -> float | None:
    """None for a block that was removed."""
    if block.flag("no_op"):
        return None
    for other in [name for name in block.values if name != key]:
        block.require(not block.values[other], other, "Only plain blocks and removed ones are served.")
    return block.number(key)


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
MODEL_TYPES = {"nemotron-nas": Family("DeciLMForCausalLM", nemotron_nas, _DEFAULTS, ("intermediate_size",))}
