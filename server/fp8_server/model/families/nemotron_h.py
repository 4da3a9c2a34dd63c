"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from fp8.ops.activations import SQUARED_RELU
from fp8_server.model.architecture import Architecture, Branch
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.experts import Experts, LatentSpace, SharedExpert
from fp8_server.model.blocks.mamba import Mamba
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.families.reading.common import MOST_LAYERS, decoder, read_attention, read_state_dtype
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.experts import read_routing

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_LONGEST_STEP = 1e20  # Configs spell "no limit" as infinity, or as some larger number than this.


def nemotron_h(config: ModelConfig) -> Architecture:
    config.require(config.text("mlp_hidden_act") == "relu2", "mlp_hidden_act", "This family squares a ReLU: relu2.")
    norm = RmsNorm(config.number("layer_norm_epsilon"))
    mlp = Mlp(config.count("intermediate_size"), config.flag("mlp_bias"), module="mixer", activation=SQUARED_RELU)
    blocks = {"M": _mamba(config, norm), "*": _attention(config), "-": mlp, "E": _experts(config, mlp)}
    return replace(
        decoder(config, ((Branch("norm", norm, blocks[letter]),) for letter in _pattern(config)), norm),
        body="backbone",
        embeddings_name="embeddings",
        final_norm_name="norm_f",
        unused={r"^(language_model\.)?mtp\.": "the multi-token prediction head serves speculative decoding only"},
    )


def _pattern(config: ModelConfig) -> str:
    """A letter for each layer. As in transformers, the list wins, and `num_hidden_layers` has no say."""
    config.read.update(("hybrid_override_pattern", "num_hidden_layers"))
    key = next(filter(config.has, ("layers_block_type", "layer_types")), None)
    pattern = "".join(_LETTERS.get(kind, "?") for kind in config.texts(key)) if key else None
    pattern = config.text("hybrid_override_pattern") if pattern is None else pattern
    if not set(pattern) <= set("M*-E") or "*" not in pattern or len(pattern) > MOST_LAYERS:
        kinds = ", ".join(_LETTERS) if key else "M, *, - and E"
        cure = f"It must name up to {MOST_LAYERS} layers of the kinds {kinds}, with attention in one or more."
        raise config.refuse(key or "hybrid_override_pattern", cure)
    return pattern


def _mamba(config: ModelConfig, norm: RmsNorm) -> Mamba:
    config.require(config.text("mamba_hidden_act") in ("silu", "swish"), "mamba_hidden_act", "Only SiLU is served.")
    config.require(_has_no_step_limit(config), "time_step_limit", "Only 0 to infinity is served.")
    groups, heads = config.count("n_groups"), config.count("mamba_num_heads")
    config.require(heads % groups == 0, "n_groups", f"It must divide mamba_num_heads, {heads}.")
    for repeat, key in (("mamba_num_groups", "n_groups"), ("mamba_state_dim", "ssm_state_size")):
        value = config.count(key)
        config.require(config.count(repeat, value) == value, repeat, f"It must equal {key}, {value}.")
    return Mamba(
        groups=groups,
        state_size=config.count("ssm_state_size", most=256),
        heads=heads,
        head_size=config.count("mamba_head_dim", most=256),
        convolution_width=config.count("conv_kernel", least=2, most=8),
        norm_eps=norm.eps,
        convolution_bias=config.flag("use_conv_bias"),
        bias=config.flag("use_bias"),
        state_dtype=read_state_dtype(config, "mamba_ssm_cache_dtype"),
    )


def _has_no_step_limit(config: ModelConfig) -> bool:
    match config.get("time_step_limit"):
        case None | [0, {"__float__": "Infinity"}]:
            return True
        case [0, int(longest) | float(longest)]:
            return longest >= _LONGEST_STEP
    return False


def _attention(config: ModelConfig) -> Attention:
    config = config.with_defaults({"head_dim": config.count("attention_head_dim", 128)})
    return replace(read_attention(config), rope=None, module="mixer")


def _experts(config: ModelConfig, mlp: Mlp) -> Experts:
    config.require(config.count("n_shared_experts") == 1, "n_shared_experts", "This family has one.")
    shared_size = config.count("moe_shared_expert_intermediate_size")
    latent = None
    if config.has("moe_latent_size"):
        size = config.count("moe_latent_size")
        latent = LatentSpace(size, "mixer.fc1_latent_proj", "mixer.fc2_latent_proj", mlp.bias)
    return Experts(
        read_routing(config),
        config.count("moe_intermediate_size"),
        "mixer",
        ("up_proj", "down_proj"),
        SharedExpert(replace(mlp, inner_size=shared_size, module="mixer.shared_experts", group_prefix="shared_")),
        "mixer.gate.e_score_correction_bias",
        SQUARED_RELU,
        latent,
    )


_DEFAULTS: dict[str, object] = {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "num_key_value_heads": 8}
_DEFAULTS |= {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_conv_bias": True, "conv_kernel": 4}
_DEFAULTS |= {"n_groups": 8, "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128}
_DEFAULTS |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "topk_group": 1}
_DEFAULTS |= {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
# These set up training or other programs' kernels, or repeat what the keys above say.
_IGNORED: tuple[str, ...] = ("chunk_size", "expand", "norm_eps", "rms_norm_eps", "num_logits_to_keep")
_IGNORED += ("time_step_floor", "time_step_min", "time_step_max", "time_step_rank", "rescale_prenorm_residual")
_IGNORED += (
    "residual_in_fp32",
    "mamba_proj_bias",
    "moe_shared_expert_overlap",
    "use_mamba_kernels",
    "num_query_groups",
)
_OMNI = Wrapper(
    "NemotronH_Omni_Reasoning_V3",
    "nemotron_h",
    r"^(vision_\w+|mlp1|multi_modal_projector|sound_\w+|audio_tower|embed_audio)\.",
    other_classes=("NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_VL_V2"),
)
MODEL_TYPES = {
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h, _DEFAULTS, _IGNORED),
    **dict.fromkeys(("nemotron_h_omni", *_OMNI.other_classes), _OMNI),
}
