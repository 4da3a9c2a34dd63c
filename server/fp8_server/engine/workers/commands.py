"""What an engine's process is told, and what it replies."""

from typing import Any, NamedTuple, Self

from fp8_server.engine.messages import Logprobs, Request, StepReport, Token
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.orders import Order, Outcome


class Add(NamedTuple):
    """Requests that share a prompt come in one command, which holds the prompt once."""

    requests: tuple[Request, ...]


class Abort(NamedTuple):
    request_ids: tuple[int, ...]


class Ping(NamedTuple):
    """Answered between two steps."""


class Pong(NamedTuple):
    pass


class Control(NamedTuple):
    """Orders are carried out one after another, and each is answered with a `Done`."""

    order: Order


class Done(NamedTuple):
    outcome: Outcome


class Ready(NamedTuple):
    info: EngineInfo


class StartFailed(NamedTuple):
    message: str  # Finished, for the user.


class Stepped(NamedTuple):
    """A report on its way. Its tokens travel as plain tuples, which pickle several times faster than named ones."""

    tokens: list[tuple[Any, ...]]
    rest: tuple[Any, ...]

    @classmethod
    def pack(cls, report: StepReport) -> Self:
        tokens = [(*each[:3], tuple(each.logprobs), *each[4:]) if each.logprobs else each[:] for each in report.tokens]
        return cls(tokens, report[1:])

    def unpack(self) -> StepReport:
        new = tuple.__new__  # A named tuple's own constructors are written in Python.
        tokens = [
            new(Token, (*each[:3], new(Logprobs, each[3]), *each[4:]) if each[3] else each) for each in self.tokens
        ]
        return StepReport(tokens, *self.rest)


Command = Add | Abort | Ping | Control
Reply = Ready | StartFailed | Stepped | Pong | Done
