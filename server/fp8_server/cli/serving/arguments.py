"""Rewrites the arguments of `serve` from TGI's and vLLM's habits into those that typer reads."""

import difflib
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from typer.core import TyperCommand

from fp8_server.cli.serving import speculation, tgi_flags, vllm_flags

NOTES = "fp8_server.notes"  # The key, in the context's `meta`, of what the log should say about these arguments.

_TRUTH_VALUES = ("true", "false", "1", "0", "yes", "no", "on", "off")
_TAKE_SEVERAL = ("--served-model-name", "--api-key", "--lora-modules")


class ServeCommand(TyperCommand):
    """Never repeats an unknown argument, which may be a secret."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        context.ignore_unknown_options = context.allow_extra_args = True
        with_value = {flag for each in self.params if not getattr(each, "is_flag", False) for flag in each.opts}
        rewritten = list(_rewrite(deque(arguments), with_value, context.meta.setdefault(NOTES, [])))
        if unknown := super().parse_args(context, rewritten):
            _refuse_unknown(unknown[0], [flag for parameter in self.params for flag in parameter.opts])
        return []


def _rewrite(arguments: deque[str], with_value: Collection[str], notes: list[str]) -> Iterator[str]:
    has_model = False
    speculative: dict[str, Any] = {}
    while arguments:
        argument = arguments.popleft()
        if not argument.startswith("-"):
            yield argument if has_model else f"--model={argument}"
            has_model = True
            continue
        flag, equals, attached = argument.partition("=")
        flag = (vllm_flags.SHORT_NAMES | {"-e": "--env"}).get(flag, flag)
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        name = flag.removeprefix("--").partition(".")[0]  # vLLM sets one key of a JSON flag as `--flag.key`.
        values = [attached] if equals else []
        if vllm_flags.is_foreign(name):
            if not values and name not in vllm_flags.ACCEPTED_SWITCHES and _starts_with_value(arguments):
                values.append(arguments.popleft())
            notes.append(vllm_flags.review(name, values))
        elif name == speculation.CONFIG or name in speculation.KEYS:
            speculative |= speculation.read(flag, attached if equals else _take_value(flag, arguments))
        elif flag in with_value:
            values = values or [_take_value(flag, arguments)]
            while has_model and flag in _TAKE_SEVERAL and _starts_with_value(arguments):
                values.append(arguments.popleft())
            has_model = has_model or flag == "--model"
            for value in values:
                if (ours := vllm_flags.in_our_words(flag, value)) is not None:
                    yield from (flag, ours)
        else:
            yield flag + equals + attached
    if speculative:
        yield from speculation.as_our_flags(speculative, notes)


def _take_value(flag: str, arguments: deque[str]) -> str:
    name = flag.removeprefix("--")
    if name in tgi_flags.SWITCHES:  # They come with or without a value.
        return arguments.popleft() if arguments and arguments[0].lower() in _TRUTH_VALUES else "true"
    if not arguments or (name in tgi_flags.IGNORED | tgi_flags.REFUSED and not _starts_with_value(arguments)):
        raise ValueError(f"{flag} needs a value.")
    return arguments.popleft()


def _starts_with_value(arguments: deque[str]) -> bool:
    return bool(arguments) and not re.match(r"-\D", arguments[0])


def _refuse_unknown(argument: str, flags: list[str]) -> NoReturn:
    if not argument.startswith("-"):
        raise ValueError("One argument is neither the model nor a flag's value. Put a value with spaces in quotes.")
    flag = argument.partition("=")[0]
    close = difflib.get_close_matches(flag, flags, n=1, cutoff=0.75)
    raise ValueError(f"No such flag: {flag}. " + (f"Did you mean {close[0]}?" if close else "See --help."))
