"""A conversation's next turn, ready to run: its prompt, and the jobs that answer it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from fp8_server.engine.messages import Reasoning
from fp8_server.text import grammars
from fp8_server.text.errors import InputError
from fp8_server.text.jobs import Job
from fp8_server.text.replies.parser import ReplyShape
from fp8_server.text.tools import Function, Toolbox
from fp8_server.text.vocabulary import Vocabulary

# Makes one choice's job from a prompt and the most tokens to generate, which is None for the room that is left.
MakeJob = Callable[[list[int], int | None], Job]


class Turn:
    """A prompt, and how the reply to it is bound and read."""

    def __init__(
        self,
        prompt: list[int],
        grammar: str | None,
        shape: ReplyShape | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        self.prompt = prompt
        self._grammar = grammar
        self._shape = shape
        self._reasoning = reasoning

    def picking_job(self, make_job: MakeJob) -> Job | None:
        """If there is one, run it first, and pass its text to `reply_job`."""
        return None

    def reply_job(self, make_job: MakeJob, max_tokens: int | None, picked: str | None = None) -> Job:
        job = make_job(self.prompt, max_tokens)
        if self._grammar:
            job = replace(job, sampling=replace(job.sampling, grammar=self._grammar))
        return replace(job, shape=self._shape, reasoning=self._reasoning)


class PickingTurn(Turn):
    """For a model with no format of its own. It picks a tool's name, and then writes the arguments or an answer."""

    def __init__(
        self, prompt: list[int], toolbox: Toolbox, in_words_only: Callable[[], Turn], vocabulary: Vocabulary
    ) -> None:
        self._openings = toolbox.openings()
        super().__init__(prompt, grammars.one_of(self._openings))
        self._in_words_only = in_words_only
        # All are checked now, so that a bad schema is refused whichever tool the model would pick.
        self._arguments = {each.name: _arguments_grammar(each) for each in toolbox.functions}
        # Choices with the same opening share one list, so that their prompt is counted once.
        self._call_prompt = cache(lambda opening: prompt + vocabulary.encode(opening, add_special_tokens=False))

    def picking_job(self, make_job: MakeJob) -> Job | None:
        if len(self._openings) == 1:
            return None
        return replace(_held_to(self._grammar, make_job(self.prompt, None)), logprobs=None, prompt_logprobs=None)

    def reply_job(self, make_job: MakeJob, max_tokens: int | None, picked: str | None = None) -> Job:
        opening = next(iter(self._openings)) if picked is None else picked
        if opening not in self._openings:
            raise InputError("the prompt leaves no room for a tool call. Shorten it, or raise --max-total-tokens.")
        function = self._openings[opening]
        if function is None:
            return self._in_words_only().reply_job(make_job, max_tokens)
        job = _held_to(self._arguments[function.name], make_job(self._call_prompt(opening), None))
        budget = min(job.max_new_tokens, max_tokens or job.max_new_tokens)
        return replace(job, max_new_tokens=budget, tool_name=function.name)


def _arguments_grammar(function: Function) -> str:
    return function.enforce(lambda schema, lenient: grammars.from_schema(schema, " ", "}", lenient))


def _held_to(grammar: str | None, job: Job) -> Job:
    """Without the stops, which would cut the JSON."""
    return replace(job, sampling=replace(job.sampling, grammar=grammar), stop=(), stop_token_ids=(), min_tokens=0)
