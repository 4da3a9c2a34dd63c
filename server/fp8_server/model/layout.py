"""The tensors that the decoder asks of a checkpoint."""

from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_server.model.config import DecoderConfig

EMBEDDINGS = "model.embed_tokens.weight"
# Exporters write Mixtral's modules under any mix of its first names and those that transformers now uses inside.
_MIXTRAL_NAMES = {
    r"\.mlp\.": ".block_sparse_moe.",
    r"\.gate_proj\.": ".w1.",
    r"\.up_proj\.": ".w3.",
    r"\.down_proj\.": ".w2.",
}


def decoder_layout(config: DecoderConfig) -> ModelLayout:
    hidden = config.hidden_size
    linears: dict[str, tuple[LinearSlot, ...]] = {}
    tensors: dict[str, tuple[int, ...]] = {EMBEDDINGS: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    attentions = {}
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        linears |= _attention(config, layer) | (_experts if config.has_experts(index) else _mlp)(config, layer)
        tensors |= {f"{layer}.{norm}.weight": (hidden,) for norm in ("input_layernorm", "post_attention_layernorm")}
        if config.qk_norm:
            tensors |= {f"{layer}.self_attn.{norm}.weight": (config.head_size,) for norm in ("q_norm", "k_norm")}
        attentions[f"{layer}.self_attn"] = config.kv_heads
    tied = {"lm_head.weight": EMBEDDINGS} if config.tied_embeddings else {}
    if not tied:
        linears["lm_head"] = (LinearSlot("lm_head", config.vocab_size, hidden),)
    renames = _MIXTRAL_NAMES if config.experts and config.experts.mixtral_names else {}
    return ModelLayout(linears, tensors, attentions, tied, renames=renames)


def _attention(config: DecoderConfig, layer: str) -> dict[str, tuple[LinearSlot, ...]]:
    hidden, queries, keys = config.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
    qkv = (
        {"qkv_proj": queries + 2 * keys}
        if config.fused_on_disk
        else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    )
    return {
        f"{layer}.qkv": _group(f"{layer}.self_attn", qkv, hidden, config.qkv_bias),
        f"{layer}.output": _group(f"{layer}.self_attn", {"o_proj": hidden}, queries, config.output_bias),
    }


def _mlp(config: DecoderConfig, layer: str) -> dict[str, tuple[LinearSlot, ...]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    gate_up = {"gate_up_proj": 2 * inner} if config.fused_on_disk else {"gate_proj": inner, "up_proj": inner}
    return {
        f"{layer}.gate_up": _group(f"{layer}.mlp", gate_up, hidden, config.mlp_bias),
        f"{layer}.down": _group(f"{layer}.mlp", {"down_proj": hidden}, inner, config.mlp_bias),
    }


def _experts(config: DecoderConfig, layer: str) -> dict[str, tuple[LinearSlot, ...]]:
    assert config.experts is not None
    hidden, inner, count = config.hidden_size, config.experts.inner_size, config.experts.count
    names = ("block_sparse_moe", "w1", "w3", "w2")
    block, gate, up, down = names if config.experts.mixtral_names else ("mlp", "gate_proj", "up_proj", "down_proj")

    def stack(modules: tuple[str, ...], outputs: int, inputs: int) -> tuple[LinearSlot, ...]:
        return tuple(
            LinearSlot(f"{layer}.{block}.experts.{expert}.{module}", outputs, inputs, expert=expert)
            for expert in range(count)
            for module in modules
        )

    return {
        f"{layer}.router": (LinearSlot(f"{layer}.{block}.gate", count, hidden, router=True),),
        f"{layer}.gate_up": stack((gate, up), inner, hidden),
        f"{layer}.down": stack((down,), hidden, inner),
    }


def _group(parent: str, widths: dict[str, int], inputs: int, bias: bool) -> tuple[LinearSlot, ...]:
    return tuple(LinearSlot(f"{parent}.{name}", width, inputs, bias) for name, width in widths.items())
