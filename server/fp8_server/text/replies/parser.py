"""Splits a reply into reasoning, text and tool calls as it arrives. How it is cut into tokens changes nothing."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from fp8_server.text.events import Kind, Part, join
from fp8_server.text.replies.formats import CallFormat, Envelope, JsonCall, ObjectCall, ReasoningFormat, TaggedCall
from fp8_server.text.replies.reader import SPACE, MalformedError, Reader, Waits
from fp8_server.text.replies.values import Types, read_tagged, read_value

_NEWLINES = re.compile(r"\n*")
_NAME = re.compile(r'[^\n<>"{\[]*')
_LIKELY_NAME = re.compile(r"[\w.:/-]{1,256}")
_NUMBER = re.compile(r":[0-9]{1,9}$")
_ID = re.compile(r"[\w-]*")


class Shown(Enum):
    """Where a reply's reasoning goes."""

    APART = auto()
    IN_TEXT = auto()
    NOWHERE = auto()


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What one reply may hold."""

    reasoning: ReasoningFormat | None = None
    opened: bool = False  # The prompt has opened the reasoning.
    shown: Shown = Shown.APART
    calls: CallFormat | None = None
    tools: Mapping[str, Mapping[str, Types]] = field(default_factory=dict)  # The types of each one's parameters.
    single_call: bool = False
    bound: bool = False  # A grammar allows calls or an answer. So a marker inside the answer is text.
    markers: Mapping[int, str] = field(default_factory=dict)  # The special tokens that the formats use.
    envelope: Envelope | None = None


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.is_reasoning = shape.opened
        self.whole_calls = 0
        self.done = False  # Nothing may follow.
        self._shape = shape
        self._reader = Reader()
        self._pieces: list[Part] = []
        self._newlines = 0  # Held back, since those beside a marker belong to no part.
        self._has_text = False
        self._has_call = False
        self._in_call = False  # Its name is out, and its arguments are not complete.
        self._flowing: Kind | None = None  # Set while the reader only passes text on, and waits for a marker.
        self._marker_start = ""
        self._steps = self._read_messages(shape.envelope) if shape.envelope else self._read_reply()

    def passes(self, text: str) -> Kind | None:
        """The quick way for most tokens: if this text is a piece just as it stands, its kind. Otherwise `push` it."""
        if self._reader.text or self._newlines or self._marker_start in text or text[-1:] in "\n":
            return None
        self._has_text = self._has_text or self._flowing is Kind.TEXT
        return self._flowing

    def push(self, text: str) -> list[Part]:
        self._reader.text += text
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return join(pieces) if len(pieces) > 1 else pieces

    def close(self, cut: bool) -> list[Part]:
        """What was still held back. `cut` says that a limit ended the reply."""
        self._reader.ended = True
        self._reader.cut = cut
        return self.push("")

    def _read_reply(self) -> Waits[None]:
        reader = self._reader
        calls = self._shape.calls
        if self._shape.reasoning:
            yield from self._read_reasoning(self._shape.reasoning)
        if calls:
            yield from self._read_text_and_calls(calls)
        if not self.done:
            self._flush_newlines(Kind.TEXT, unless=self.whole_calls > 0 and not (yield from reader.peek()))
            self._flowing = Kind.TEXT
            self._marker_start = "\n"
            yield from reader.until((), self._pass_text)

    def _read_messages(self, envelope: Envelope) -> Waits[None]:
        shape, previous = self._shape, None
        while True:
            recipient, stray = yield from self._read_header(envelope)
            self.is_reasoning = recipient == envelope.reasoner
            kind = Kind.REASONING if self.is_reasoning and shape.shown is not Shown.IN_TEXT else Kind.TEXT
            to_tool = recipient not in ("", envelope.user, envelope.reasoner)
            calls = shape.calls if to_tool or not (recipient or shape.bound) else None
            self._newlines = 2 if kind is previous and not to_tool else 0
            previous = None if to_tool else kind
            self._write(kind, stray)
            markers = (envelope.end, calls.marker) if calls and calls.marker else (envelope.end,)
            while (found := (yield from self._flow(kind, *markers))) and calls and found != envelope.end:
                yield from self._read_calls(calls)
                if self.done:
                    return
            if not (yield from self._reader.accept(envelope.end)):
                return self._flush_newlines(kind, unless=self.whole_calls > 0)
            self.is_reasoning = False

    def _read_header(self, envelope: Envelope) -> Waits[tuple[str, str]]:
        """The recipient, if there is one, and what was taken although it proved to be no header."""
        reader, recipient = self._reader, ""
        yield from self._skip(envelope.start)
        reader.taken.clear()
        if (yield from self._skip(envelope.before_recipient)):
            recipient = yield from reader.span(_NAME)
        if (yield from self._skip(envelope.after_recipient)):
            return recipient, ""
        return "", "".join(reader.taken)

    def _skip(self, word: str) -> Waits[bool]:
        """Take a word, or as much of it as came before a limit."""
        reader = self._reader
        if found := (yield from reader.sees(word)) or (reader.cut and word.startswith(reader.text)):
            reader.take(len(word))
        return found

    def _read_text_and_calls(self, calls: CallFormat) -> Waits[None]:
        reader = self._reader
        gap = yield from reader.span(SPACE)
        if not calls.marker:
            return (yield from self._read_calls(calls, gap))
        if not (yield from reader.sees(calls.marker)):
            self._write_text(gap)
            if self._shape.bound:
                return None
        while not self.done and (yield from self._flow(Kind.TEXT, calls.marker)):
            yield from self._read_calls(calls)
            if self._shape.single_call and self._has_call:
                break
        return None

    def _read_reasoning(self, markers: ReasoningFormat) -> Waits[None]:
        reader = self._reader
        gap = yield from reader.span(_NEWLINES if self._shape.opened else SPACE)
        # Some models repeat the marker with which the prompt ends.
        if (yield from reader.accept(markers.opening)):
            self.is_reasoning = True
            yield from reader.accept(markers.label)
        elif not self._shape.opened:
            return self._write_text(gap.lstrip("\n") if self._shape.bound else gap)
        if self._shape.shown is Shown.IN_TEXT:
            self._write_text("".join(reader.taken))
            yield from self._flow(Kind.TEXT, markers.closing)
            self._write_text(reader.take(len(markers.closing)))
            self.is_reasoning = False
            return None
        yield from reader.span(_NEWLINES)
        closed = yield from self._flow(Kind.REASONING, markers.closing)
        self._flush_newlines(Kind.REASONING, unless=closed is not None)
        reader.take(len(markers.closing))
        self.is_reasoning = False
        yield from reader.span(_NEWLINES)
        return None

    def _flow(self, kind: Kind, *markers: str) -> Waits[str | None]:
        """Pass the text on, and return the marker that ended it."""
        starts = {marker[0] for marker in markers}
        self._flowing = kind if len(starts) == 1 else None
        self._marker_start = starts.pop()
        found = yield from self._reader.until(markers, partial(self._write, kind))
        self._flowing = None
        return found

    def _read_calls(self, calls: CallFormat, gap: str = "") -> Waits[None]:
        """The calls that follow a marker. Whatever does not make a whole call comes back as text."""
        reader = self._reader
        reader.taken = [gap]
        before = self.whole_calls
        try:
            yield from reader.accept(calls.preamble)
            yield from reader.expect(calls.opening)
            while True:
                yield from reader.expect(calls.before_call)
                yield from self._read_call(calls)
                yield from reader.expect(calls.after_call)
                reader.taken.clear()
                self.done = self._shape.single_call
                if self.done or not calls.closing or (yield from reader.comes(calls.closing)):
                    break
                yield from reader.expect(calls.separator)
            if not self.done:
                yield from reader.expect(calls.closing)
                yield from self._read_after_calls(calls)
        except MalformedError:
            only_markers_are_missing = self.whole_calls > before and not "".join(reader.taken).strip()
            if reader.ended and (only_markers_are_missing or (self._in_call and reader.cut)):
                self.done = True
            else:
                self._write_text("".join(reader.taken))
            self._in_call = False

    def _read_after_calls(self, calls: CallFormat) -> Waits[None]:
        reader = self._reader
        gap = yield from reader.span(SPACE)
        self.done = not reader.text or (yield from reader.accept(calls.ending))
        if not self.done and self._has_text and not self._newlines and not (yield from reader.sees(calls.marker)):
            self._write_text(gap)  # Keeps the texts before and after the calls apart.

    def _read_call(self, calls: CallFormat) -> Waits[None]:
        reader = self._reader
        match calls.call:
            case JsonCall() as call:
                yield from self._read_json_call(call, must_be_known=not calls.marker)
            case ObjectCall() as call:
                name = (yield from reader.span(_NAME)).strip()
                name = self._checked(_NUMBER.sub("", name) if call.numbered else name)
                if (yield from reader.accept(call.before_id)):
                    yield from reader.span(_ID)
                yield from reader.expect(call.after_name)
                if not (yield from reader.comes("{")):
                    raise MalformedError
                self._begin_call(name)
                yield from read_value(reader, self._write_arguments, call.quote)
                self._end_call()
            case TaggedCall() as call:
                name = self._checked((yield from reader.span(_NAME)).strip())
                yield from reader.expect(call.after_name)
                if not ((yield from reader.comes(call.before_key)) or (yield from reader.comes(calls.after_call))):
                    raise MalformedError
                self._begin_call(name)
                types = self._shape.tools.get(name, {})
                yield from read_tagged(reader, self._write_arguments, call, calls.after_call, types)
                self._end_call()

    def _read_json_call(self, call: JsonCall, must_be_known: bool) -> Waits[None]:
        """The members may come in any order. Arguments can only be passed on at once if the name came first."""
        reader = self._reader
        name = None
        early_arguments = None
        is_out = False
        members = 0
        yield from reader.expect("{")
        while True:
            key = yield from self._read_json()
            yield from reader.expect(":")
            members += 1
            if is_out or key not in ('"name"', f'"{call.arguments_key}"', '"arguments"'):
                if must_be_known and name is None and key != '"type"':
                    raise MalformedError  # Other JSON is an answer, which should not be held back.
                yield from self._read_json()
            elif key == '"name"':
                if not (yield from reader.comes('"')):
                    raise MalformedError
                name = self._checked(json.loads((yield from self._read_json())), must_be_known)
            elif not (yield from reader.comes("{")):
                raise MalformedError
            elif name is None:
                early_arguments = yield from self._read_json()
            else:
                self._begin_call(name)
                yield from read_value(reader, self._write_arguments)
                self._end_call()
                is_out = True
            if not (yield from reader.comes(",")):
                break
            reader.take(1)
        yield from reader.expect("}")
        if not is_out:
            # Members that we skipped may have been meant as the arguments.
            if name is None or (early_arguments is None and (members > 1 or must_be_known)):
                raise MalformedError
            self._begin_call(name)
            self._write_arguments(early_arguments or "{}")
            self._end_call()
        reader.taken.clear()

    def _read_json(self) -> Waits[str]:
        pieces: list[str] = []
        yield from self._reader.span(SPACE)
        yield from read_value(self._reader, pieces.append)
        return "".join(pieces)

    def _checked(self, name: str, must_be_known: bool = False) -> str:
        """A call to a tool that does not exist is still a call: the client can tell the model so."""
        if name not in self._shape.tools and (must_be_known or not _LIKELY_NAME.fullmatch(name)):
            raise MalformedError
        return name

    def _begin_call(self, name: str) -> None:
        self._has_call = self._in_call = True
        self._pieces.append(Part(Kind.CALL, "", name))

    def _write_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Part(Kind.CALL, text))

    def _end_call(self) -> None:
        self._in_call = False
        self.whole_calls += 1
        self._reader.taken.clear()

    def _pass_text(self, text: str) -> None:
        if text:
            self._pieces.append(Part(Kind.TEXT, text))

    def _write_text(self, text: str) -> None:
        self._write(Kind.TEXT, text)

    def _write(self, kind: Kind, text: str) -> None:
        if body := text.rstrip("\n"):
            self._pieces.append(Part(kind, "\n" * self._newlines + body))
            self._newlines = 0
            self._has_text = self._has_text or kind is Kind.TEXT
        self._newlines += len(text) - len(body)

    def _flush_newlines(self, kind: Kind, unless: bool) -> None:
        if self._newlines and not unless:
            self._pieces.append(Part(kind, "\n" * self._newlines))
        self._newlines = 0
