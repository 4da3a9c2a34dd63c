"""Guessing how a text goes on, from where its end occurred before."""

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE

LONGEST_MATCH = 8


def look_up(history: Tensor, batch: AttentionBatch, newest: Tensor, count: int) -> Tensor:
    """int32 [rows, count]: what followed the longest earlier match of each text's end, and of those the latest.

    A row's text is what `history` [slots] holds up to its position, and then its `newest` token. A guess that reaches
    the end of the text repeats itself. With no match, the newest token is repeated.
    """
    if not history.is_cuda:
        return look_up_torch(history, batch, newest, count)
    from fp8.ops.lookup import kernel

    return kernel.look_up(history, batch, newest, count)


def look_up_torch(history: Tensor, batch: AttentionBatch, newest: Tensor, count: int) -> Tensor:
    guesses = newest[:, None].repeat(1, count)
    for row, span in enumerate(batch.spans):
        pages = history[:-1].view(-1, PAGE_SIZE)[torch.tensor(span.pages)]
        text = np.append(pages.flatten()[: span.start + 1].cpu().numpy(), newest[row].item())
        ends = np.arange(len(text) - 1)
        best = ends[-1]
        for back in range(min(LONGEST_MATCH, len(text))):
            ends = ends[(ends >= back) & (text[ends - back] == text[-1 - back])]
            best = ends[-1] if len(ends) else best
        guesses[row] = torch.from_numpy(np.resize(text[best + 1 :], count))
    return guesses
