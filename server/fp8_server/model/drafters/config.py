"""Reads a head that has a checkpoint of its own."""

from collections.abc import Collection, Sequence

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.headers import read_headers
from fp8_loaders.files.settings import Settings
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.drafters.base import Wanted
from fp8_server.model.drafters.head import EMBEDDINGS, Head, require_same_vocabulary
from fp8_server.model.families import read_config

_ANOTHER = "Use a drafter made for this model."


def flattened(checkpoint: Checkpoint, section: str) -> Settings:
    """Its keys may stand in a section, or at the top."""
    config = Settings(checkpoint.config, "config.json: ")
    return Settings({**config.values, **config.section(section).values}, config.where)


def read_layer_ids(config: Settings, key: str) -> tuple[int, ...]:
    ids = config.get(key, [])
    if not isinstance(ids, list) or not all(type(each) is int for each in ids):
        raise config.refuse(key, "It must be a list of layer numbers.")
    return tuple(ids)


def read_head(
    checkpoint: Checkpoint, own_keys: Collection[str], taps: Sequence[int], wanted: Wanted, family: str | None = None
) -> Head:
    """Apart from `own_keys`, its config is that of a small model of the `family`, or else of the one that it names."""
    config = Settings(checkpoint.config, "config.json: ")
    values = config.section("transformer_layer_config").values or config.values
    dropped = (*own_keys, "architectures", "draft_vocab_size", "target_hidden_size")
    values = {key: value for key, value in values.items() if key not in dropped}
    if family:
        slides = "sliding_attention" in Settings(values, config.where).texts("layer_types")
        values |= {"model_type": family} | ({"use_sliding_window": True} if slides else {})
    model = read_config(values)
    target = wanted.target.architecture
    require_same_vocabulary(model, wanted)
    if any(len(layer) != 2 or type(layer[0].block) is not Attention or layer[0].after for layer in model.layers):
        raise CheckpointError("Only drafters with layers like Llama's or Qwen3's are supported.")
    stored = read_headers(checkpoint.files).tensors
    has_embeddings, has_output = EMBEDDINGS in stored, f"{model.head}.weight" in stored
    size = config.count("target_hidden_size", model.hidden_size)
    if size != target.hidden_size or (size != model.hidden_size and not (has_embeddings and has_output)):
        raise CheckpointError(f"It is for a hidden size of {size}, but the model's is {target.hidden_size}. {_ANOTHER}")
    if not taps or not all(0 <= tap <= len(target.layers) for tap in taps):
        raise CheckpointError(
            f"It reads the inputs of layers {list(taps)}, but the model has {len(target.layers)} layers. {_ANOTHER}"
        )
    prefixes = tuple(f"layers.{index}." for index in range(len(model.layers)))
    return Head(
        config.count("draft_vocab_size", model.vocab_size) if has_output else model.vocab_size,
        model.hidden_size,
        model.context_length,
        model.layers,
        model.final_norm,
        unused={r"^(d2t|t2d)$": "it maps the drafter's tokens to the model's", r"^verifier_": "only training reads it"},
        warnings=model.warnings,
        prefixes=("midlayer.", *prefixes[1:]) if "midlayer.input_layernorm.weight" in stored else prefixes,
        projected_size=len(taps) * size,
        embedded_tokens=model.vocab_size * has_embeddings,
        has_output=has_output,
    )
