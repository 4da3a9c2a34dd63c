"""A streamed token's logprobs as JSON text, in the shape of OpenAI's chats."""

from collections.abc import Iterable, Sequence
from functools import cache
from json.encoder import encode_basestring_ascii as json_string

import pydantic_core

from fp8_server.text.events import Scored
from fp8_server.text.vocabulary import Rivals, Vocabulary

IMPOSSIBLE = -9999.0  # OpenAI's logprob for a token that cannot be chosen; clients compare these numbers.


class LogprobWriter:
    """Writes what `logprob_entry` gives many times quicker, from templates in which only the numbers are missing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Each holds at most one entry for each id.
        self._bytes = cache(lambda token_id: pydantic_core.to_json(list(vocabulary.bytes_of(token_id))).decode())
        self._template_alone = cache(self._make_template_alone)

    def entry(self, token: Scored) -> str:
        """For a token that has a logprob and is labelled with its text."""
        top = token.top
        rivals: Iterable[str]
        logprobs: Sequence[float | None]
        if type(top) is Rivals:  # `isinstance` is slow with an abstract base.
            ids, logprobs = top.logprobs.top_columns()
            rivals = map(self._template_alone, ids)
        else:
            logprobs = [rival.logprob for rival in top]
            rivals = [self._template(rival.id, rival.text) for rival in top]
        template = f'{self._template(token.id, token.text)[:-1]},"top_logprobs":[{",".join(rivals)}]}}'
        # This writes floats four times as fast as `repr`, and as exactly.
        numbers = pydantic_core.to_json((token.logprob, *logprobs), inf_nan_mode="null").decode()
        if "null" in numbers:
            numbers = numbers.replace("null", str(IMPOSSIBLE))
        return template % tuple(numbers[1:-1].split(","))

    def _template(self, token_id: int, text: str) -> str:
        return f'{{"token":{json_string(text).replace("%", "%%")},"logprob":%s,"bytes":{self._bytes(token_id)}}}'

    def _make_template_alone(self, token_id: int) -> str:
        vocabulary = self._vocabulary
        special = vocabulary.specials.get(token_id)
        return self._template(token_id, vocabulary.text_alone(token_id) if special is None else special)
