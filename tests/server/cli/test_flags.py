"""An option is declared once. What cannot be made from its declaration is compared with it here."""

import dataclasses
import inspect
import os
import re
from pathlib import Path

import pytest

from fp8_server import llm
from fp8_server.api.http.settings import Settings
from fp8_server.cli import flags
from fp8_server.cli.serving import tgi_flags
from fp8_server.cli.serving.set_up import flag_reader, set_up_from
from fp8_server.engine.options import EngineOptions

DOCS = Path(__file__).parents[3] / "docs"
SHOWN = [each for each in flag_reader().params if not each.hidden and each.name != "version"]
LLM_KEYWORDS = list(inspect.signature(llm.LLM).parameters.values())[1:]
LLM_KEYWORDS = [each for each in LLM_KEYWORDS if each.name != "lora_adapters"]


def documented():
    """The row of each of serve's flags: its variable, and its default."""
    section = (DOCS / "flags.md").read_text().partition("\n## serve")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(--[a-z0-9-]+)`[^|]*\|([^|]*)\|([^|]*)\|", section, re.MULTILINE)
    return {flag: (variable.strip(" `"), default.strip(" `")) for flag, variable, default in rows}


def test_the_docs_give_each_flag_of_serve_with_its_variable_and_default():
    rows = documented()
    assert set(rows) == {each.opts[0] for each in SHOWN}
    for each in SHOWN:
        variable, default = rows[each.opts[0]]
        assert variable == (each.envvar or ""), each.name
        if each.default is not None:
            assert default == ("off" if each.is_flag else str(each.default)), each.name


def test_the_docs_name_each_tgi_flag_that_is_not_honoured():
    text = (DOCS / "migrating-from-tgi.md").read_text()
    assert [name for name in tgi_flags.IGNORED | tgi_flags.REFUSED if f"`--{name}`" not in text] == []


def test_without_flags_serve_has_the_declared_defaults(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    set_up = set_up_from({"model-id": "m"})
    assert set_up.settings == Settings("m")
    assert set_up.options == EngineOptions("m", max_batch_size=set_up.settings.max_concurrent_requests)


@pytest.mark.parametrize(("owner", "part"), [(EngineOptions, "options"), (Settings, "settings")])
def test_each_switch_and_count_reaches_its_own_field(monkeypatch, owner, part):
    declared = {each.name for each in flags.declared_by(owner)}
    for flag in (each for each in SHOWN if each.name in declared and (each.is_flag or each.metavar == "N")):
        monkeypatch.setattr(os, "environ", {flag.envvar: "true" if flag.is_flag else "77"})
        value = getattr(getattr(set_up_from({"model-id": "m", "api-key": "k"}), part), flag.name)
        assert value == (not getattr(owner("m"), flag.name) if flag.is_flag else 77), flag.name


def test_llm_takes_the_engines_options_with_their_defaults():
    declared = {each.name: each.default for each in dataclasses.fields(EngineOptions)}
    not_taken = ("model_id", "hub_cache", "prefix_caching", "enforce_eager", "rendezvous", "adapters", "weight_updates")
    assert {each.name: each.default for each in LLM_KEYWORDS} == {
        name: default for name, default in declared.items() if name not in not_taken
    }


def test_llm_passes_each_argument_to_the_option_of_its_name(monkeypatch):
    def stop(*_, **keywords):
        raise InterruptedError(keywords)

    monkeypatch.setattr(llm, "EngineOptions", stop)
    given = {each.name: each.name for each in LLM_KEYWORDS}
    with pytest.raises(InterruptedError) as caught:
        llm.LLM("m", **given)
    assert caught.value.args == (given | {"adapters": (), "weight_updates": True},)
