"""The server's engine, in the caller's process."""

import gc
import math
import operator
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fp8_server.engine.messages import Sampling, Token
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.workers.start import start_engine
from fp8_server.text.events import joined_text
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]  # Of the output, with the EOS token if there was one.
    finish_reason: str  # "length" or "eos_token".


class LLM:
    """A loaded model. On a GPU it takes the free memory for its KV cache, unless `max_batch_total_tokens` is given.

    The arguments are those of `fp8-server serve`. Use it from one thread at a time.
    """

    def __init__(
        self,
        id_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: str = "auto",
        dtype: str | torch.dtype = "auto",
        quantize: str | None = None,
        backend: str = "auto",
        weight_only: bool = False,
        kv_cache_dtype: str = "auto",
        max_total_tokens: int | None = None,
        max_batch_prefill_tokens: int = 8192,
        max_batch_total_tokens: int | None = None,
        max_batch_size: int = 256,
        cuda_memory_fraction: float = 1.0,
        speculate: int = 0,
        drafter: str | None = None,
        fixed_drafts: bool = False,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name not in ("self", "id_or_folder")}
        keywords |= {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
        options = EngineOptions(os.fspath(id_or_folder), **keywords)
        self._engine: Engine | None = start_engine(options)
        self._vocabulary = Vocabulary(self._engine.info.folder)
        self._vocabulary.mark_special(self._engine.info.eos_token_ids)

    def generate(
        self,
        prompts: str | Iterable[str | list[int]],
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> list[Completion]:
        """Continue each prompt, given as text or token ids. A temperature of 0 is greedy."""
        for name, value, valid, wanted in (
            ("temperature", temperature, 0 <= temperature < math.inf, "0 or more"),
            ("top_k", top_k, top_k >= 0, "0 (off) or more"),
            ("top_p", top_p, 0 < top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", repetition_penalty, 0 < repetition_penalty < math.inf, "above 0"),
            ("seed", seed, seed is None or 0 <= seed < 2**64, "None, or an unsigned 64-bit number"),
        ):
            if not valid:
                raise ValueError(f"{name} is {value}. It must be {wanted}.")
        sampling = Sampling(repetition_penalty=repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p)
        jobs = []
        for prompt in [prompts] if isinstance(prompts, str) else prompts:
            token_ids = self._vocabulary.encode(prompt) if isinstance(prompt, str) else _token_ids(prompt)
            seeded = replace(sampling, seed=secrets.randbits(64) if seed is None else seed)
            jobs.append(Job(token_ids, max_new_tokens, seeded))
        return [self._completion(job, tokens) for job, tokens in zip(jobs, self._run(jobs), strict=True)]

    def logits(self, token_ids: Iterable[int]) -> Tensor:
        """float32 [tokens, vocab] on the CPU, through the serving path and its KV cache."""
        return self._open_engine().logits(_token_ids(token_ids))

    def close(self) -> None:
        """Give the model's memory back."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise ValueError("This LLM was closed. Make a new one.")
        return self._engine

    def _run(self, jobs: list[Job]) -> list[list[Token]]:
        engine = self._open_engine()
        outputs: list[list[Token]] = [[] for _ in jobs]
        try:
            for index, job in enumerate(jobs):
                engine.add(job.request(index))
            while engine.has_work:
                report = engine.step()
                for failure in report.failures:
                    raise RuntimeError(f"Prompt {failure.request_id} failed: {failure.message}")
                for token in report.tokens:
                    outputs[token.request_id].append(token)
        finally:
            engine.reset()
        return outputs

    def _completion(self, job: Job, tokens: list[Token]) -> Completion:
        deltas = list(map(Choice(0, job, self._vocabulary).push, tokens))
        return Completion(joined_text(deltas), [token.id for token in tokens], str(deltas[-1].finish_reason))


def _token_ids(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise ValueError("A prompt is a string or a list of integer token ids. Pass a list of such prompts.") from None
