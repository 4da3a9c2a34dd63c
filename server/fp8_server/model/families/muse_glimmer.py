"""The text of Muse Glimmer: gated attention, of which the layers without a window have no RoPE."""

from dataclasses import replace

from fp8_server.model.architecture import Architecture, SoftCap
from fp8_server.model.blocks.attention import Attention, OutputGate
from fp8_server.model.blocks.embeddings import Stem
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.families.reading.common import (
    decoder,
    each_layer,
    layer_count,
    read_attention,
    read_layer_types,
    read_norm,
    require_silu,
    sandwich,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper


def muse_glimmer(config: ModelConfig) -> Architecture:
    require_silu(config, "hidden_activation")
    mlp = Mlp(config.count("intermediate_size"))
    norm = read_norm(config)
    before, after = (RmsNorm(eps, weight_offset=1.0) for eps in (norm.eps, config.number("post_norm_eps")))
    layers = (sandwich(attention, mlp, before, after) for attention in _attentions(config))
    cap = SoftCap(config.number("final_logit_softcapping"), config.number("output_multiplier"))
    return replace(decoder(config, layers, norm), stem=Stem(norm_eps=norm.eps), logit_cap=cap)


def _attentions(config: ModelConfig) -> list[Attention]:
    attention = with_biases(config, read_attention(config))
    rope = attention.rope
    assert rope
    attention = replace(
        attention,
        qk_norm=replace(read_norm(config), weighted=False),
        score_scale=config.number("qk_scale_factor") * attention.head_size**-0.5,
        output_gate=OutputGate("gate_proj"),
    )
    is_local = [bool(n % 4) for n in reversed(range(layer_count(config)))]
    windows = {"full_attention": None, "sliding_attention": config.count("sliding_window")}
    kinds = read_layer_types(config, list(windows), (list(windows)[local] for local in is_local))
    thetas = each_layer(config, "layer_rope_theta", (rope.theta * local for local in is_local))
    config.require(all(each in (0, rope.theta) for each in thetas), "layer_rope_theta", "Each must be 0 or rope_theta.")
    return [
        replace(attention, window=windows[kind], rope=rope if theta else None)
        for kind, theta in zip(kinds, thetas, strict=True)
    ]


_DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 2, "head_dim": 128}
_DEFAULTS |= {"sliding_window": 2048, "post_norm_eps": 1e-8, "qk_scale_factor": 3.87}
_DEFAULTS |= {"final_logit_softcapping": 20.0, "output_multiplier": 0.19611613513818404}
_CLASS = "MuseGlimmerForConditionalGeneration"
MODEL_TYPES = {
    "muse_glimmer_text": Family(_CLASS, muse_glimmer, _DEFAULTS),
    "muse_glimmer": Wrapper(_CLASS, "muse_glimmer_text", r"^(model\.)?vision_(tower|adapter|projection)\."),
}
