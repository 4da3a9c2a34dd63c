"""Tiny random drafters in each published format, and what their authors' code makes of them.

As a script it writes tests/checkpoints/draft-logits.safetensors. That needs speculators 0.9.0 and dflash 0.1.0, with a
transformers that both accept.
"""

import json

import torch
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS, expected
from exports import random_model

STORED_LOGITS = CHECKPOINTS / "draft-logits.safetensors"
PROMPT = expected("base-bf16")["input_ids"][:37]
LENGTH = 70
DEPTH = 3
COMPARED_TOKENS = list(range(1, 260, 20))  # All are in the reduced vocabulary, which has the odd tokens.
LAYER = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4, "head_dim": 16}
LAYER |= {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 128}
LLAMA = LAYER | {"model_type": "llama", "num_hidden_layers": 1}
QWEN3 = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}
WINDOWS = {"use_sliding_window": True, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "eagle3": LLAMA | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 130},
    "eagle3-speculators": {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": QWEN3 | {"num_hidden_layers": 1},
        "draft_vocab_size": 130,
        "eagle_aux_hidden_state_layer_ids": [0, 5],
        **dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), True),
    },
    "eagle3-one-norm": {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": LLAMA,
        "draft_vocab_size": 260,
        "norm_before_fc": True,
    },
    "dflash": QWEN3
    | {"architectures": ["DFlashDraftModel"], "num_target_layers": 7, "dflash_config": {"mask_token_id": 257}},
    "dflash-speculators": {
        "speculators_model_type": "dflash",
        "transformer_layer_config": LLAMA,
        "draft_vocab_size": 130,
        "aux_hidden_state_layer_ids": [1, 2, 6],
        "block_size": DEPTH + 1,
        "mask_token_id": 257,
    },
    "dflash-options": QWEN3
    | WINDOWS
    | {
        "architectures": ["DFlashDraftModel"],
        "num_target_layers": 7,
        "block_size": 8,
        "dflash_config": {
            "mask_token_id": 257,
            "target_layer_ids": [0, 3, 6],
            "input_embedding_scale": 2.0,
            "output_multiplier": 0.7,
            "final_logit_softcapping": 2.0,
        },
    },
}
TAP_COUNTS = {"eagle3-speculators": 2, "dflash": 2}


def target_model():
    return random_model("llama", num_hidden_layers=7, num_key_value_heads=2)


def greedy_text(model):
    text = PROMPT
    while len(text) < LENGTH:
        text = torch.cat((text, model(text[None]).logits[0, -1:].argmax(1)))
    return text


def weights_of(name):
    config = CONFIGS[name]
    layer = config.get("transformer_layer_config", config)
    is_eagle = name.startswith("eagle3")
    taps = TAP_COUNTS.get(name, 3)
    inputs = 128 if is_eagle else 64
    own = {"q_proj": (64, inputs), "k_proj": (32, inputs), "v_proj": (32, inputs), "o_proj": (64, 64)}
    own |= {"q_norm": (16,), "k_norm": (16,)} if layer["model_type"] == "qwen3" or not is_eagle else {}
    own = {f"self_attn.{module}": shape for module, shape in own.items()}
    own |= {"mlp.gate_proj": (80, 64), "mlp.up_proj": (80, 64), "mlp.down_proj": (64, 80)}
    own |= dict.fromkeys(["input_layernorm", "post_attention_layernorm", *["hidden_norm"] * is_eagle], (64,))
    prefixes = ["midlayer"] if name == "eagle3" else [f"layers.{n}" for n in range(layer["num_hidden_layers"])]
    shapes = {f"{prefix}.{module}": shape for prefix in prefixes for module, shape in own.items()}
    shapes |= {"fc": (64, 64 * taps), "norm": (64,)}
    shapes |= {"lm_head": (config["draft_vocab_size"], 64)} if "draft_vocab_size" in config else {}
    shapes |= {} if is_eagle else {"hidden_norm": (64,)}
    shapes |= {"embed_tokens": (260, 64)} if name == "eagle3-speculators" else {}
    shapes |= {"input_norm": (64 * taps,)} if config.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{n}": (64,) for n in range(taps) if config.get("fc_norm")}
    weights = randomized({f"{module}.weight": shape for module, shape in shapes.items()})
    if config.get("draft_vocab_size") == 130:
        weights |= {"d2t": torch.arange(130) + 1, "t2d": torch.arange(260) % 2 == 1}
    return weights


def randomized(shapes):
    generator = torch.Generator().manual_seed(1)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: 1 + noise / 4 if noise.ndim == 1 else noise / 8 for name, noise in noises.items()}


def write_drafter(name, folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    save_file(weights_of(name), folder / "model.safetensors")
    return str(folder)


def in_speculators(name, model_class, target):
    from transformers import AutoConfig

    config = dict(CONFIGS[name])
    layer = AutoConfig.for_model(**config.pop("transformer_layer_config", LLAMA))
    layer._attn_implementation = "eager"
    options = {key: value for key, value in config.items() if key in model_class.config_class.model_fields}
    model = model_class(model_class.config_class(transformer_layer_config=layer, **options)).eval()
    weights = {key.replace("midlayer", "layers.0"): value for key, value in weights_of(name).items()}
    report = model.load_state_dict({"embed_tokens.weight": target.model.embed_tokens.weight} | weights, strict=False)
    assert not report.unexpected_keys and all(key.startswith("verifier") for key in report.missing_keys), report
    ids = (torch.arange(config["draft_vocab_size"]) + weights.get("d2t", 0)).tolist()
    return model, [ids.index(token) for token in COMPARED_TOKENS]


def eagle3_logits(name, target, text, states):
    """[position of the row that drew, depth, token], if every earlier draft was right. It is their training pass."""
    from speculators.models.eagle3 import Eagle3DraftModel

    model, columns = in_speculators(name, Eagle3DraftModel, target)
    steps = []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    taps = torch.cat([states[layer] for layer in CONFIGS[name].get("eagle_aux_hidden_state_layer_ids", (2, 3, 4))], 2)
    model(taps[:, :-1], text[None, 1:], torch.zeros(1, LENGTH - 1, dtype=torch.long), ttt_steps=DEPTH)
    return torch.stack(steps, 1)[:, :, columns]


def speculators_dflash_logits(name, target, text, states):
    from speculators.models.dflash import DFlashDraftModel

    model, columns = in_speculators(name, DFlashDraftModel, target)
    taps = torch.cat([states[layer] for layer in model.target_layer_ids], 2)
    ones = torch.ones(1, LENGTH, dtype=torch.long)
    _, logits, _, counted, positions = model._backbone_forward(
        taps, text[None], ones, states[-1], ones, max_anchors=LENGTH
    )
    rows = {int(positions[row]): row for row in range(0, len(positions), DEPTH + 1) if counted[0, row + 1]}
    return torch.stack([logits[0, rows[start] + 1 :][:DEPTH, columns] for start in range(1, LENGTH - DEPTH - 1)])


def dflash_logits(name, target, text, states):
    from dflash.model import DFlashDraftModel, extract_context_feature
    from transformers import Qwen3Config

    model = DFlashDraftModel(Qwen3Config(**CONFIGS[name])).eval()
    model.load_state_dict(weights_of(name))
    taps = extract_context_feature(states, model.target_layer_ids)
    scale = CONFIGS[name]["dflash_config"].get("input_embedding_scale", 1)
    logits = []
    for start in range(1, LENGTH):
        block = target.model.embed_tokens(torch.tensor([[text[start], *[model.mask_token_id] * DEPTH]])) * scale
        hidden = model(torch.arange(start + DEPTH + 1)[None], noise_embedding=block, target_hidden=taps[:, :start])
        logits.append(model.compute_logits(hidden[0, 1:], target.lm_head)[:, COMPARED_TOKENS])
    return torch.stack(logits)


if __name__ == "__main__":
    with torch.no_grad():
        target = target_model()
        text = greedy_text(target)
        states = target(text[None], output_hidden_states=True).hidden_states
        oracles = {name: eagle3_logits if name.startswith("eagle3") else dflash_logits for name in CONFIGS}
        oracles["dflash-speculators"] = speculators_dflash_logits
        logits = {name: oracle(name, target, text, states).contiguous() for name, oracle in oracles.items()}
    save_file(logits | {"text": text}, STORED_LOGITS)
