"""The server's engine, in the caller's process."""

import gc
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fp8_loaders.updates.tensors import Weight, by_tensor_name
from fp8_server.conventions import OPENAI
from fp8_server.engine import orders
from fp8_server.engine.live.engine import LiveEngine
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_live_engine
from fp8_server.text.chat import ChatModel, ChatOptions
from fp8_server.text.completion import Completion, completion_of
from fp8_server.text.events import Delta
from fp8_server.text.fields.offline import ChatSettings, PromptSettings
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.vocabulary import Vocabulary

Json = Mapping[str, Any]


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
        fp8_attention: bool = True,
        batch_invariant: bool = False,
        speculate: int = 0,
        drafter: str | None = None,
        fixed_drafts: bool = False,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        lora_adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name not in ("self", "id_or_folder")}
        keywords |= {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
        named = keywords.pop("lora_adapters") or {}
        adapters = tuple(orders.LoadAdapter(name, os.fspath(source)) for name, source in named.items())
        options = EngineOptions(os.fspath(id_or_folder), **keywords, adapters=adapters, weight_updates=True)
        self._engine: LiveEngine | None = start_live_engine(options)
        self._vocabulary = Vocabulary(self._engine.info.folder)
        self._vocabulary.mark_special(self._engine.info.eos_token_ids)
        self._chat_models: dict[str | None, ChatModel] = {}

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
        per_prompt: Sequence[Json] | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Continue each prompt, given as text or token ids. A temperature of 0 is greedy.

        `settings` are further fields of a request, such as `stop`, `logprobs` or `adapter`, or a JSON `schema`.
        `per_prompt` has each prompt's own settings, which win. By default, only a terminal gets a `progress` bar.
        """
        settings |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings |= {"repetition_penalty": repetition_penalty, "seed": seed}
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        given = _for_each(listed, settings, per_prompt)
        adapters = [each.pop("adapter", None) for each in given]
        if per_prompt is None:
            settings.pop("adapter", None)
            read = [PromptSettings.read(settings)] * len(listed)
        else:
            read = [PromptSettings.read(each) for each in given]
        return self._run(list(map(self._prompt_job, listed, read)), adapters, progress)

    def chat(
        self,
        conversations: Sequence[Json] | Sequence[Sequence[Json]],
        max_new_tokens: int | None = None,
        *,
        chat_template: str | None = None,
        per_prompt: Sequence[Json] | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Answer a list of messages, or each of several. By default, a reply may fill the context.

        `settings` are those of `generate`, and a chat request's, such as `tools` and `chat_template_kwargs`.
        """
        info = self._open_engine().info
        if chat_template not in self._chat_models:
            self._chat_models[chat_template] = ChatModel(info.folder, self._vocabulary, ChatOptions(chat_template))
        listed = [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations
        given = _for_each(listed, settings | {"max_new_tokens": max_new_tokens}, per_prompt)
        adapters = [each.pop("adapter", None) for each in given]
        read = [ChatSettings.read(each | {"messages": messages}) for messages, each in zip(listed, given, strict=True)]
        model = self._chat_models[chat_template]
        turns = [model.turn(each.conversation(OPENAI, each.prompt_room(info), each.answer())) for each in read]
        makers = [partial(each.job, self._vocabulary, info) for each in read]
        picking = {index: job for index, turn in enumerate(turns) if (job := turn.picking_job(makers[index]))}
        picked = self._run(list(picking.values()), [adapters[index] for index in picking], progress)
        picks = dict(zip(picking, (each.text for each in picked), strict=True))
        jobs = [
            turn.reply_job(makers[index], read[index].max_new_tokens, picks.get(index))
            for index, turn in enumerate(turns)
        ]
        return self._run(jobs, adapters, progress)

    def logits(self, token_ids: Iterable[int], *, adapter: str | None = None) -> Tensor:
        """float32 [tokens, vocab] on the CPU, through the serving path and its KV cache."""
        self._open_engine().require_ready()
        return self._open_engine().logits(_token_ids(token_ids), adapter)

    def load_adapter(self, name: str, id_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> None:
        """Load a LoRA adapter that PEFT has saved, in place of any that has this name."""
        self._open_engine().carry_out(orders.LoadAdapter(name, os.fspath(id_or_folder), revision, replaces=True))

    def unload_adapter(self, name: str) -> None:
        self._open_engine().carry_out(orders.UnloadAdapter(name))

    def load_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Weight] | Iterable[tuple[str, Weight]],
        *,
        revision: str | None = None,
    ) -> None:
        """Replace the weights where they lie, by another checkpoint's of the same model or by named tensors.

        Floats are quantized as the served weights were. If it raises ValueError, nothing has changed.
        """
        engine = self._open_engine()
        if isinstance(weights, str | os.PathLike):
            engine.carry_out(orders.LoadWeights(os.fspath(weights), revision))
            return
        if revision is not None:
            raise ValueError("revision is for a model on the hub. Leave it out for tensors.")
        tensors = by_tensor_name(weights)
        if isinstance(weights, Mapping):
            engine.check(tensors)
        engine.write(tensors)

    def sleep(self) -> None:
        """Lend the GPU's memory to others until `wake`. The weights wait in the host's memory."""
        self._open_engine().carry_out(orders.Sleep())

    def wake(self) -> None:
        self._open_engine().carry_out(orders.Wake())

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

    def _open_engine(self) -> LiveEngine:
        if self._engine is None:
            raise ValueError("This LLM was closed. Make a new one.")
        return self._engine

    def _prompt_job(self, prompt: str | list[int], settings: PromptSettings) -> Job:
        info = self._open_engine().info
        token_ids = (
            self._vocabulary.encode(prompt, settings.add_special_tokens)
            if isinstance(prompt, str)
            else _token_ids(prompt)
        )
        kept = settings.kept_tokens(settings.prompt_room(info)) or len(token_ids)
        job = settings.job(self._vocabulary, info, token_ids[-kept:], settings.max_new_tokens)
        if answer := settings.answer():
            return replace(job, sampling=replace(job.sampling, grammar=answer.grammar(self._vocabulary)))
        return job

    def _run(self, jobs: list[Job], adapters: list[str | None], progress: bool | None) -> list[Completion]:
        engine = self._open_engine()
        engine.require_ready()
        running: dict[int, list[Delta]] = {index: [] for index in range(len(jobs))}
        results: dict[int, Completion] = {}
        try:
            for index, job in enumerate(jobs):
                engine.add(replace(job.request(index), adapter=adapters[index]))
            choices = [Choice(index, job, self._vocabulary) for index, job in enumerate(jobs)]
            with _progress_bar(len(jobs), progress) as advance:
                while engine.has_work:
                    report = engine.step()
                    for failure in report.failures:
                        raise RuntimeError(f"Prompt {failure.request_id} failed: {failure.message}")
                    for token in report.tokens:
                        index = token.request_id
                        if index not in running:  # A step may bring several tokens, and an earlier one was a stop.
                            continue
                        running[index].append(choices[index].push(token))
                        if running[index][-1].finish_reason:
                            engine.abort(index)
                            results[index] = completion_of(choices[index], running.pop(index))
                            advance()
        finally:
            engine.reset()
        return [results[index] for index in range(len(jobs))]


def _for_each(prompts: Sequence[Any], shared: Json, per_prompt: Sequence[Json] | None) -> list[dict[str, Any]]:
    if per_prompt is not None and len(per_prompt) != len(prompts):
        raise ValueError(f"per_prompt has {len(per_prompt)} entries for {len(prompts)} prompts. Give one for each.")
    return [{**shared, **own} for own in per_prompt or [{}] * len(prompts)]


@contextmanager
def _progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[], None]]:
    if not total or not (sys.stderr and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=wanted is None, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task("Generating", total=total))


def _token_ids(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise ValueError("A prompt is a string or a list of integer token ids. Pass a list of such prompts.") from None
