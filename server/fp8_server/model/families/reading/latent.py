"""Latent attention and its indexer, as config.json spells them."""

import math
from dataclasses import replace

from fp8.ops.rope import Pairing
from fp8_server.model.blocks.latent import Indexer, LatentAttention
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.rope import Scaling
from fp8_server.model.families.reading.common import read_layer_types
from fp8_server.model.families.reading.config import ModelConfig
from fp8_server.model.families.reading.rope import optional_number, read_rope, rope_section

# Of the norms inside the block, whatever rms_norm_eps says.
_INNER_EPS = 1e-6
# transformers has had both names.
_INDEXED_LAYERS = ("indexed_attention", "deepseek_sparse_attention")


def read_latent_attention(config: ModelConfig, *, states_share: bool = False) -> LatentAttention:
    """With `states_share`, a `partial_rotary_factor` repeats how much of a whole head RoPE turns."""
    heads = config.count("num_attention_heads")
    config.require(config.count("num_key_value_heads", heads) == heads, "num_key_value_heads", f"It must be {heads}.")
    key_size = config.count("qk_nope_head_dim", most=256)
    rotated = _power_of_two(config, "qk_rope_head_dim", 16, 64)
    stored = rope_section(config)
    partial = states_share and any([each.has("partial_rotary_factor") for each in (stored, config)])  # noqa: C419
    rope = read_rope(config, key_size + rotated if partial else rotated, partial=partial)
    config.require(rope.size == rotated, "qk_rope_head_dim", f"partial_rotary_factor makes it {rope.size}.")
    sharpness = 1.0
    if rope.scaling != Scaling.NONE:
        sharpness += 0.1 * optional_number(stored, "mscale_all_dim") * math.log(max(rope.factor, 1.0))
    return LatentAttention(
        heads=heads,
        key_size=key_size,
        value_size=config.count("v_head_dim", most=256),
        latent_size=_power_of_two(config, "kv_lora_rank", 32, 512),
        query_latent_size=config.count("q_lora_rank") if config.has("q_lora_rank") else None,
        rope=replace(rope, pairing=read_pairing(config, "rope_interleave")),
        norm=RmsNorm(_INNER_EPS),
        score_scale=sharpness**2 / math.sqrt(key_size + rotated),
        bias=config.flag("attention_bias"),
    )


def with_indexer(config: ModelConfig, attention: LatentAttention, pairing: Pairing) -> LatentAttention:
    config.require(attention.query_latent_size, "q_lora_rank", "The indexer makes its queries from that latent.")
    if config.has("layer_types"):
        read_layer_types(config, _INDEXED_LAYERS, ())
    size = _power_of_two(config, "index_head_dim", attention.rope.size, 128)
    indexer = Indexer(
        config.count("index_n_heads", most=64), size, replace(attention.rope, pairing=pairing), _INNER_EPS
    )
    return replace(attention, indexer=indexer, kept=config.count("index_topk", most=1 << 16))


def read_pairing(config: ModelConfig, key: str) -> Pairing:
    return Pairing.NEIGHBOURS if config.flag(key, True) else Pairing.HALVES


def _power_of_two(config: ModelConfig, key: str, least: int, most: int) -> int:
    size = config.count(key, least=least, most=most)
    config.require(size.bit_count() == 1, key, "Only powers of two are served.")
    return size
