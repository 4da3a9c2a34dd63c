import logging
import os

import pytest

from fp8_server.cli import logs, secrets
from fp8_server.cli.serving.set_up import set_up_from

KEY = "s3cret-k3y"
STORED = [KEY, f"{KEY}\n", f" {KEY}\r\n", f'"{KEY}"', f"'{KEY}'\n", f"\ufeff{KEY}"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def keys(**flags):
    return set_up_from({"model": "m"} | flags).settings.api_keys


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("variable", ["API_KEY", "VLLM_API_KEY"])
def test_a_key_in_a_variable_or_a_flag_is_bare_however_it_was_stored(environment, variable, stored):
    assert keys(**{"api-key": stored})[0] == KEY
    environment[variable] = stored
    assert keys()[0] == KEY


@pytest.mark.parametrize("stored", [*STORED[:-1], f'export API_KEY="{KEY}"\n'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_so_is_one_in_a_file(environment, tmp_path, stored, encoding):
    (tmp_path / "key").write_bytes(stored.encode(encoding))
    assert keys(**{"api-key-file": str(tmp_path / "key")})[0] == KEY
    environment.update(API_KEY_FILE=str(tmp_path / "key"), HF_TOKEN_FILE=str(tmp_path / "key"))
    for _ in range(2):
        secrets.tidy_hub_token()
    assert keys()[0] == environment["HF_TOKEN"] == KEY


def test_a_key_with_spaces_stays_whole_and_a_flag_replaces_it(environment):
    environment["API_KEY"] = "two words"
    assert keys() == ("two words",)
    assert keys(**{"api-key": KEY}) == (KEY,)


@pytest.mark.parametrize(
    ("variables", "content", "complaint"),
    [
        ({"API_KEY": "\n"}, None, "is empty"),
        ({"VLLM_API_KEY": '""'}, None, "is empty"),
        ({}, b"\n", "is empty"),
        ({}, f"{KEY}\nDEBUG=1\n".encode(), "several lines"),
        ({}, b"\xff\x80", "not text"),
        ({"API_KEY": KEY}, b"other", "Set only one"),
        ({"API_KEY_FILE": KEY}, None, "cannot be read"),
    ],
)
def test_a_secret_that_failed_to_load_is_an_error_that_hides_it(environment, tmp_path, variables, content, complaint):
    environment.update(variables)
    if content:
        (tmp_path / "key").write_bytes(content)
        environment["API_KEY_FILE"] = str(tmp_path / "key")
    with pytest.raises(ValueError, match=complaint) as caught:
        keys()
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_secret_that_another_library_quotes_does_not_reach_the_log(environment, monkeypatch, capsys, as_json):
    environment["HF_TOKEN"] = "hf_s3cret_token"
    monkeypatch.setattr(logging, "root", logging.RootLogger("INFO"))
    monkeypatch.setattr(logs, "_OUR_PACKAGES", ())
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    logs.set_up_logging(logging.INFO, as_json, [KEY])
    error = OSError(f"Bearer hf_s3cret_token, {KEY}, http://me:s3cret@pw@127.0.0.1/path")
    logging.root.error("It failed", exc_info=error)
    assert "Bearer ***, ***, http://***@127.0.0.1/path" in capsys.readouterr().err


def test_a_server_takes_the_key_from_a_file_in_either_header(launch_scripted, monkeypatch, tmp_path):
    monkeypatch.undo()
    (tmp_path / "key").write_text(f'"{KEY}"\n')
    server = launch_scripted(env={"API_KEY_FILE": str(tmp_path / "key")}).wait_until_ready()
    offers = [{"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}, {"x-api-key": f'"{KEY}"'}, {"x-api-key": ""}]
    assert [server.request("/generate", {"inputs": "say(x)"}, each).status for each in offers] == [200, 200, 200, 401]
