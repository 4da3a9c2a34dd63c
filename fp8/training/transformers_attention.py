"""FP8 attention as an attention implementation of transformers."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fp8.training.flash import attention

NAME = "fp8"
_CURE = "Use attn_implementation='sdpa' for it."
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")


def register_attention() -> str:
    """Make "fp8" an `attn_implementation` of transformers models, and return that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    # Without a mask function of its own, an implementation is never told of padding or windows.
    AttentionMaskInterface.register(NAME, _mask)
    return NAME


@dataclass(frozen=True, slots=True)
class _Packed:
    """Stands for a mask: the batch's rows, joined end to end, are causal sequences of these lengths."""

    lengths: list[int]


def _mask(*args: Any, **kwargs: Any) -> _Packed | None:
    """Called once for all layers, so the GPU is waited for once."""
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(*args, **kwargs)
    return None if mask is None else _packed(mask)


def _packed(mask: Tensor) -> _Packed:
    if mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[2] == mask.shape[3]:
        visible = mask[:, 0]
        real = visible.diagonal(0, 1, 2)
        # A run of padding becomes a sequence of its own, which keeps it out of the real tokens' scales.
        starts = torch.ones_like(real)
        starts[:, 1:] = (real[:, 1:] != real[:, :-1]) | (real[:, 1:] & ~visible.diagonal(-1, 1, 2))
        sequences = starts.flatten().cumsum(0).view(real.shape)
        honoured = (sequences[:, :, None] == sequences[:, None, :]).tril()
        # Padding is what no token sees. What it sees itself does not matter.
        if not ((honoured != visible) & real[:, :, None] | visible & ~real[:, None, :]).any():
            return _Packed(sequences.flatten().bincount()[1:].tolist())
    raise ValueError(
        "FP8 attention honours boolean causal masks with padding at either end or with packed sequences, but this "
        f"{list(mask.shape)} {mask.dtype} mask is something else, such as a window, a gap or a cache. {_CURE}"
    )


def _require_kept_apart(lengths: list[int], batch: int, options: dict[str, Any]) -> None:
    """transformers makes a mask for packed sequences only without a cache, and otherwise lets them see each other."""
    positions = options.get("position_ids")
    offsets = options.get("cu_seq_lens_q")
    starts = [] if offsets is None else offsets.tolist()
    if positions is not None and positions.ndim == 2:
        zeros = positions.expand(batch, -1).flatten() == 0
        starts += ((zeros[1:] & ~zeros[:-1]).nonzero().flatten() + 1).tolist()
    if not set(starts) <= set(accumulate(lengths, initial=0)):
        raise ValueError(
            "position_ids or cu_seq_lens_q describe packed sequences, but the model's mask lets them see each other. "
            "Pass position_ids that start again at 0, use_cache=False, and no attention_mask."
        )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Packed | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    asked = [name for name in _UNSUPPORTED if options.get(name) is not None]
    switches = {"dropout": dropout, "output_attentions": options.get("output_attentions")}
    asked += [name for name, on in switches.items() if on]
    if asked:
        raise ValueError(f"This model asks for {' and '.join(asked)}, which FP8 attention lacks. {_CURE}")
    batch, heads, tokens, size = query.shape
    if isinstance(attention_mask, Tensor):
        attention_mask = _packed(attention_mask.expand(batch, *attention_mask.shape[1:]))
    if not getattr(module, "layer_idx", None):  # The first layer speaks for all, as this waits for the GPU.
        _require_kept_apart(attention_mask.lengths if attention_mask else [tokens] * batch, batch, options)
    # The softmax ignores what all keys share, such as a bias, but it would use up their codes' precision.
    key = key - key.detach().mean(2, keepdim=True)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        # A single query follows its cached keys, and sees them all.
        out = attention(query, key, value, causal=causal and tokens > 1, softmax_scale=scaling)
    else:
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))
        out = attention(q, k, v, causal=True, softmax_scale=scaling, lengths=attention_mask.lengths)
    return out.transpose(1, 2).reshape(batch, tokens, heads, size), None
