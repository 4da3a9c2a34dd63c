"""The tensors that the decoder asks of a checkpoint."""

from fp8_loaders.layout import LinearSlot, ModelLayout
from fp8_server.model.config import DecoderConfig

_EMBEDDINGS = "model.embed_tokens.weight"


def decoder_layout(config: DecoderConfig) -> ModelLayout:
    hidden = config.hidden_size
    linears: dict[str, tuple[LinearSlot, ...]] = {}
    tensors: dict[str, tuple[int, ...]] = {_EMBEDDINGS: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    attentions = {}
    for layer in (f"model.layers.{index}" for index in range(config.layers)):
        linears |= _layer_linears(config, layer)
        tensors |= {f"{layer}.{norm}.weight": (hidden,) for norm in ("input_layernorm", "post_attention_layernorm")}
        if config.qk_norm:
            tensors |= {f"{layer}.self_attn.{norm}.weight": (config.head_size,) for norm in ("q_norm", "k_norm")}
        attentions[f"{layer}.self_attn"] = config.kv_heads
    if config.tied_embeddings:
        return ModelLayout(linears, tensors, attentions, tied={"lm_head.weight": _EMBEDDINGS})
    return ModelLayout(linears | {"lm_head": (LinearSlot("lm_head", config.vocab_size, hidden),)}, tensors, attentions)


def _layer_linears(config: DecoderConfig, layer: str) -> dict[str, tuple[LinearSlot, ...]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    if config.fused_on_disk:
        qkv, gate_up = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
    else:
        qkv, gate_up = {"q_proj": queries, "k_proj": keys, "v_proj": keys}, {"gate_proj": inner, "up_proj": inner}

    def group(parent: str, widths: dict[str, int], inputs: int, bias: bool) -> tuple[LinearSlot, ...]:
        return tuple(LinearSlot(f"{layer}.{parent}.{name}", width, inputs, bias) for name, width in widths.items())

    return {
        f"{layer}.qkv": group("self_attn", qkv, hidden, config.qkv_bias),
        f"{layer}.output": group("self_attn", {"o_proj": hidden}, queries, config.output_bias),
        f"{layer}.gate_up": group("mlp", gate_up, hidden, config.mlp_bias),
        f"{layer}.down": group("mlp", {"down_proj": hidden}, inner, config.mlp_bias),
    }
