"""Which formats a model writes, by what its template makes of a sample."""

from collections.abc import Mapping

from fp8_server.text.events import join
from fp8_server.text.prompts.fitting import SAMPLE_ARGUMENTS, SAMPLE_NAME, Fitter
from fp8_server.text.replies.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat, named
from fp8_server.text.replies.parser import ReplyParser, ReplyShape


def call_format(fitter: Fitter, parser_name: str | None) -> CallFormat | None:
    """The format in which the template's sample call parses back to itself."""
    formats = named(CALL_FORMATS, parser_name, "--tool-call-parser") if parser_name else CALL_FORMATS
    source = fitter.template.source
    sample = fitter.sample_call
    fitting = [each for each in formats if _parses(each, sample) and (each.marker or each.signature in source)]
    # Versions of a format may differ only in white space, which the parser passes over and a grammar does not.
    fitting.sort(key=lambda each: each.head(SAMPLE_NAME) not in sample)
    if not fitting and (parser_name or (fitter.knows_tools and not sample)):
        fitting = [each for each in formats if each.signature in source]
    return next(iter(fitting), formats[0] if parser_name else None)


def _parses(calls: CallFormat, sample: str) -> bool:
    before_name = sample[: max(sample.rfind(SAMPLE_NAME), 0)]
    start = max(before_name.rfind(calls.opening.rstrip("\n[") or calls.marker or "{"), 0)
    parser = ReplyParser(ReplyShape(calls=calls, tools={SAMPLE_NAME: {}}))
    parts = join(parser.push(sample[start:]) + parser.close(cut=False))
    return bool(parts) and parts[0].name == SAMPLE_NAME and parts[0].arguments() == SAMPLE_ARGUMENTS


def reasoning_format(source: str, added_tokens: Mapping[str, int], parser_name: str | None) -> ReasoningFormat | None:
    if parser_name:
        return named(REASONING_FORMATS, parser_name, "--reasoning-parser")[0]
    in_template = [each for each in REASONING_FORMATS if each.closing in source or each.opening in source]
    in_vocabulary = [each for each in REASONING_FORMATS if each.closing in added_tokens]
    return next(iter(in_template + in_vocabulary), None)
