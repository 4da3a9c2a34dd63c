"""From a request's fields to its jobs, for every protocol but TGI's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.service import Service, check_at_most
from fp8_server.text.conversation import Conversation
from fp8_server.text.events import joined_text
from fp8_server.text.fields.answers import Answer
from fp8_server.text.fields.sampling import SamplingFields
from fp8_server.text.jobs import Job

_MIN_STOP_SEQUENCES = 16  # lm-eval sends more than TGI's default of four.


class JobMaker:
    def __init__(
        self,
        service: Service,
        fields: SamplingFields,
        max_tokens: int | None,
        logprobs: int | None = None,
        *,
        raw_logprobs: bool = True,
        must_fit: bool = False,  # Refuse a `max_tokens` that is over the room left, rather than lower it.
    ) -> None:
        settings = service.settings
        stop_limit = max(settings.max_stop_sequences, _MIN_STOP_SEQUENCES)
        check_at_most(len(fields.stops), stop_limit, "the number of stop strings", "--max-stop-sequences")
        check_at_most(logprobs or 0, settings.max_top_n_tokens, "the number of logprobs", "--max-top-n-tokens")
        check_at_most(fields.prompt_logprobs or 0, settings.max_top_n_tokens, "`prompt_logprobs`", "--max-top-n-tokens")
        fields.check_length(max_tokens, "max_tokens")
        self._service = service
        self._fields = fields
        self._max_tokens = max_tokens
        self._logprobs = logprobs
        self._raw_logprobs = raw_logprobs
        self._must_fit = must_fit
        self._turn_tokens = 0

    @property
    def prompt_room(self) -> int:
        """The most tokens that a prompt can have and still leave room for the reply."""
        return min(self._service.max_input_tokens, self._service.info.max_total_tokens - (self._max_tokens or 1))

    def prompt_tokens(self, generation: Generation) -> int:
        """A model that picks its tool first has read the tools, even if it then answers from a prompt without them."""
        return max(generation.prompt_tokens, self._turn_tokens)

    async def for_prompts(self, prompts: Sequence[list[int]], count: int, answer: Answer | None) -> list[Job]:
        blank = await self._blank_job()
        if answer:
            grammar = await self._service.grammar(answer.grammar, self._service.vocabulary)
            blank = replace(blank, sampling=replace(blank.sampling, grammar=grammar))
        return [self._job(blank, repeat, prompt, self._max_tokens) for prompt in prompts for repeat in range(count)]

    async def for_turn(self, generation: Generation, conversation: Conversation, count: int = 1) -> list[Job]:
        """Where the model has to pick a tool first, it picks now."""
        service = self._service
        blank = await self._blank_job()
        run = service.grammar if conversation.is_constrained else service.in_worker
        turn = await run(service.chat.turn, conversation)
        self._budget(turn.prompt, self._max_tokens)
        self._turn_tokens = len(turn.prompt)
        makers = [partial(self._job, blank, repeat) for repeat in range(count)]
        picking = [job for make in makers if (job := turn.picking_job(make))]
        if not picking:
            return [turn.reply_job(make, self._max_tokens) for make in makers]
        service.dispatcher.start(generation, picking)
        pairs = zip(makers, map(joined_text, await generation.take_all()), strict=True)
        return await service.in_worker(lambda: [turn.reply_job(make, self._max_tokens, pick) for make, pick in pairs])

    async def _blank_job(self) -> Job:
        service = self._service
        fields = self._fields
        make = partial(fields.blank_job, service.defaults, service.vocabulary, service.info.vocab_size)
        is_long = fields.bad_words or fields.allowed_token_ids
        blank = await service.in_worker(make, self._raw_logprobs) if is_long else make(self._raw_logprobs)
        return replace(blank, logprobs=self._logprobs)

    def _job(self, blank: Job, repeat: int, prompt: list[int], max_tokens: int | None) -> Job:
        """For a prompt's choice number `repeat`."""
        seed = self._fields.seed
        sampling = self._service.seeded(blank.sampling, None if seed is None else seed + repeat)
        return replace(blank, prompt=prompt, max_new_tokens=self._budget(prompt, max_tokens), sampling=sampling)

    def _budget(self, prompt: list[int], max_tokens: int | None) -> int:
        budget = self._service.token_budget(prompt, max_tokens if self._must_fit else None, "max_tokens")
        return min(budget, max_tokens or budget, self._service.defaults.max_new_tokens or budget)
