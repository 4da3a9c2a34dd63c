import pytest

from fp8_server.text import grammars
from fp8_server.text.errors import InputError


@pytest.fixture
def compiled(monkeypatch):
    seen, check = [], grammars._check
    monkeypatch.setattr(grammars, "_check", lambda grammar: seen.append(grammar) or check(grammar))
    grammars._check_once.cache_clear()
    return seen


def test_a_schema_that_comes_again_is_not_compiled_again(compiled):
    made = [grammars.from_schema({"type": kind}) for kind in ("integer", "string", "integer", "string")]

    assert compiled == made[:2] == made[2:]


def test_a_bad_grammar_is_refused_every_time():
    for _ in range(2):
        with pytest.raises(InputError, match="cannot be compiled"):
            grammars.from_regex("(")


def test_a_huge_grammar_is_not_kept_in_memory(compiled):
    choices = [f"{number:0100}" for number in range(1500)]

    grammars.one_of(choices)

    assert len(compiled) == 1
    assert grammars._check_once.cache_info().currsize == 0
