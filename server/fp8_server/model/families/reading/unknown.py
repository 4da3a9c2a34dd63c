"""Says what the server lacks for a model of no known family."""

import re
from collections.abc import Collection
from types import MappingProxyType

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.settings import Settings

# A block that no family has -> the keys that ask for it, and the model types that have it without saying so.
MISSING_BLOCKS = MappingProxyType(
    {
        "attention within fixed chunks": r"llama4(_text)?",
        "attention sinks": r"gpt_oss|mimo_v2.*|add_\w+_attention_sink_bias",
        "compressed attention": r"compress_(rates|ratios)",
        "attention to selected blocks of tokens": r"index_topk_blocks",
        "latent attention within a window": r"dots3_note(_text)?",
        "query and key norms after RoPE": r"hunyuan(_v1_dense|_v1_moe)?",
        "soft-capped attention scores": r"attn_logit_softcapping",
        "ALiBi": r"alibi|bloom|mpt",
        "an encoder": r"is_encoder_decoder",
        "Kimi delta attention": r"kimi_linear|kda_.*",
        "lightning attention": r"minimax(_m1|_text_01)?|bailing_moe_linear",
        "Mamba-1": r"(falcon_)?mamba|mamba_dt_rank",
        "gated short convolutions": r"conv_L_cache",
        "several residual streams": r"hc_mult|altup_num_inputs",
        "routing by token id": r"num_hash_layers",
        "routing weights on the experts' inputs": r"llama4(_text)?|moe_apply_router_weight_on_input",
        "a clamped SwiGLU": r"step3p[57]|.*swiglu_limit.*",
        "LayerNorm": r"gpt2|gptj|gpt_neox|opt|bloom|mpt|falcon|phi|cohere2?|starcoder2|stablelm",
        "learned positions": r"gpt2|opt",
    }
)


def unknown_family(config: Settings, served: Collection[str]) -> CheckpointError:
    """The refusal of a config whose `model_type` is not among the `served`."""
    text = config.section("text_config") or config.section("llm_config") or config
    signs = [config.text("model_type", ""), *(key for key, value in text.values.items() if value)]
    signs.append(text_type := text.text("model_type", ""))
    if missing := [block for block, rule in MISSING_BLOCKS.items() if any(re.fullmatch(rule, sign) for sign in signs)]:
        cause = f"The server has no block for {', nor for '.join(missing)}."
    elif text_type in served:
        cause = f"Its text model, {text_type}, is served, but not inside this wrapper."
    else:
        cause = (
            "The server has no description of this family, and its config names no block that is known to be missing."
        )
    return config.refuse(
        "model_type",
        f"{cause} It runs {', '.join(sorted(served))}. For other dense causal models, use fp8_loaders.from_pretrained.",
    )
