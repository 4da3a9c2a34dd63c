import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest

import scripted
from fp8_server.cli import flags, logs
from fp8_server.cli.serve import ensure_writable_kernel_cache
from fp8_server.cli.serving import tgi_flags
from fp8_server.cli.serving.listener import listening_address
from fp8_server.cli.serving.set_up import flag_reader
from servers import wait_until


def test_a_tgi_manifest_works_with_flags_winning_over_variables(launch_scripted, scripted_folder):
    variables = {
        "MODEL_ID": str(scripted_folder),
        "HOSTNAME": "127.0.0.1",
        "QUANTIZE": "fp8",
        "KV_CACHE_DTYPE": "fp8_e4m3fn",
        "MAX_TOTAL_TOKENS": "999",
        "MAX_INPUT_LENGTH": "100",
        "MAX_CONCURRENT_REQUESTS": "1000",
        "JSON_OUTPUT": "true",
        "DISABLE_GRAMMAR_SUPPORT": "false",
        "TRUST_REMOTE_CODE": "false",
        "FP8_SERVER_NO_PREFIX_CACHING": "true",
        "COMPUTE_TYPE": "my\r\ncard",
        "LOG_LEVEL": "info,text_generation_router=debug",
    }
    given = (
        "--max-total-tokens=200",
        "--cuda-graphs",
        "1,2",
        "-e",
        "--num-shard=1",
        "--sharded",
        "false",
        "--weight-only",
    )
    server = launch_scripted(*given, model=None, command=scripted.LAUNCHER, env=variables).wait_until_ready()

    info = server.ok("/info")
    wanted = {"quantize": "fp8", "kv_cache_dtype": "fp8_e4m3fn", "max_batch_size": 512, "prefix_caching": False}
    assert info["engine"]["options"].items() >= (wanted | {"weight_only": True}).items()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (100, 200)
    grammar = {"grammar": {"type": "regex", "value": "x"}}
    reply = server.request("/generate", {"inputs": "say(x)", "parameters": grammar})
    assert (reply.status, reply.headers["x-compute-type"]) == (200, "my-card")
    messages = [json.loads(line)["fields"]["message"] for line in server.log.splitlines()]
    noted = {message.split()[0] for message in messages if "has no effect" in message}
    assert noted == {"--cuda-graphs", "--env"}


def test_the_http_process_loads_neither_torch_nor_transformers(scripted_server):
    scripted_server.ok("/v1/chat/completions", {"messages": [{"role": "user", "content": "say(x)"}]})
    assert not any("libtorch" in each.path for each in psutil.Process(scripted_server.process.pid).memory_maps())
    serving_imports = "import fp8_server.api.http.server, fp8_server.api.protocols"
    code = f"import sys, fp8_server.cli.main; print(*sys.modules); {serving_imports}; print(*sys.modules)"
    before_spawn, serving = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert {"fastapi", "aiohttp", "numpy", "huggingface_hub"}.isdisjoint(before_spawn.split())
    assert {"torch", "transformers", "opentelemetry.sdk", "grpc"}.isdisjoint(serving.split())


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("--max-input-tokens 9 --max-total-tokens 9", "--max-input-tokens (9) must be less than --max-total-tokens"),
        ("--max-input-tokens 4096", "--max-input-tokens (4096) must be less than --max-total-tokens"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "must not exceed --max-batch-total-tokens"),
        ("--max-input-tokens 9 --max-input-length 9", "--max-input-length"),
        ("--cuda-memory-fraction nan", "--cuda-memory-fraction"),
        ("--quantize awq", "'awq' is not supported"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3fn"),
        ("--api-key=", "--api-key is empty"),
        ("--api-kye=s3cret", "Did you mean --api-key?"),
        ("--model-id /nowhere/\x1b[2J", "\\x1b[2J has no tokenizer.json"),
    ],
)
def test_bad_flags_stop_the_server_with_a_reason_and_no_traceback(launch_scripted, given, complaint):
    server = launch_scripted(*given.split(), env={"COLUMNS": "300"})
    assert server.exit_status() != 0
    assert complaint in server.log
    assert "Traceback" not in server.log
    assert "s3cret" not in server.log


def test_a_port_in_use_is_reported_before_loading(launch_scripted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        server = launch_scripted(port=other.getsockname()[1], env={"SCRIPTED_LOAD_GATE": str(tmp_path / "never")})
        assert server.exit_status() == 1
    assert "Change --port" in server.log


def test_a_port_that_is_taken_during_loading_is_reported_too(launch_scripted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    server = launch_scripted(port=port, env={"SCRIPTED_LOAD_GATE": str(tmp_path / "open")})
    wait_until(lambda: "Loading" in server.log, "the engine is loading")
    with socket.create_server(("127.0.0.1", port)):
        (tmp_path / "open").touch()
        assert server.exit_status() == 1
    assert "Change --port" in server.log
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"SHARDED": "false", "NUM_SHARD": "2"}, "--sharded is false"),
        ({"SHARDED": "true", "NUM_SHARD": "1"}, "--sharded is true"),
        ({"SHARDED": "yes"}, "must be true or false"),
    ],
)
def test_contradictory_sharding_is_refused(launch_scripted, variables, complaint):
    server = launch_scripted(env=variables)
    assert server.exit_status() == 1
    assert complaint in server.log


def test_an_empty_key_variable_does_not_open_the_server(launch_scripted):
    server = launch_scripted(env={"API_KEY": ""})
    assert server.exit_status() == 1
    assert "--api-key is empty" in server.log


@pytest.mark.parametrize("command", [scripted.SERVE[:-1], scripted.LAUNCHER])
def test_the_version_needs_no_model(command):
    printed = subprocess.check_output([*command, "--version"], text=True)
    assert printed == f"fp8-server {metadata.version('fp8-server')}\n"


def test_help_leaves_out_the_flags_that_exist_only_for_compatibility():
    text = subprocess.check_output([*scripted.SERVE, "--help"], text=True, env=os.environ | {"COLUMNS": "300"})
    assert "--max-input-tokens" in text
    assert not any(f"--{name} " in text for name in [*tgi_flags.IGNORED, *tgi_flags.REFUSED, "max-input-length"])


def notes_for(monkeypatch, arguments, variables):
    monkeypatch.setattr(os, "environ", variables)
    notes = flag_reader().main(["--model-id=acme/model", *arguments], "serve", standalone_mode=False).notes
    return [note for note in notes if "has no effect" in note]


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ([], {"ROPE_SCALING": "linear"}, "--rope-scaling is not supported"),
        (["--rope-scaling=dynamic"], {}, "config.json"),
        (["--ngrok"], {}, "--ngrok is not supported"),
        (["--speculate"], {}, "--speculate"),
        (["org/model"], {}, "--model-id"),
    ],
)
def test_tgi_flags_that_cannot_be_honoured_are_refused(monkeypatch, arguments, variables, complaint):
    with pytest.raises(ValueError, match=complaint):
        notes_for(monkeypatch, arguments, variables)


def test_switches_that_are_off_and_unrelated_variables_pass_in_silence(monkeypatch):
    assert notes_for(monkeypatch, [], {"NGROK": "false", "LORA_ADAPTERS": "", "ENV": "production"}) == []


@pytest.mark.parametrize(
    ("given", "noted"),
    [
        ("", 1),
        (" true", 1),
        ("=true", 1),
        (" --port 1", 1),
        (" false", 0),
        ("=false", 0),
        (" --max-waiting-tokens -1", 2),
    ],
)
def test_tgis_switches_are_taken_with_or_without_a_value(monkeypatch, given, noted):
    assert len(notes_for(monkeypatch, f"--trust-remote-code{given}".split(), {})) == noted


@pytest.mark.parametrize(
    ("flag", "variable", "for_serve", "for_launcher"),
    [
        (None, "", "127.0.0.1", "0.0.0.0"),
        (None, "tgi-7d9c-x2", "127.0.0.1", "0.0.0.0"),
        (None, "192.0.2.1", "127.0.0.1", "192.0.2.1"),
        ("::", "192.0.2.1", "::", "::"),
    ],
)
def test_only_the_launcher_reads_hostname_and_listens_everywhere(monkeypatch, flag, variable, for_serve, for_launcher):
    monkeypatch.setenv("HOSTNAME", variable)
    assert (listening_address(flag, False), listening_address(flag, True)) == (for_serve, for_launcher)


def test_serve_does_not_widen_a_mistyped_address_to_every_interface():
    with pytest.raises(ValueError, match="must be an IP address"):
        listening_address("127.0.0.l", as_launcher=False)


def test_an_older_tgi_volume_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HF_HOME": str(tmp_path)})
    (tmp_path / "models--org--old").mkdir()
    assert flags.find_hub_cache("org/old", None) == str(tmp_path)
    assert flags.find_hub_cache("org/old", "/chosen") == "/chosen"
    assert flags.find_hub_cache("org/new", None) is None


def test_log_level_takes_tgis_values_and_refuses_others(monkeypatch):
    monkeypatch.setenv("LOG_LEVEL", "text_generation_router=debug,WARN")
    assert logs.level_from_environment() == logging.WARNING
    monkeypatch.setenv("LOG_LEVEL", "loud")
    with pytest.raises(ValueError, match="Use debug"):
        logs.level_from_environment()


def test_a_kernel_cache_that_cannot_be_written_is_replaced_with_a_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "usable"))
    ensure_writable_kernel_cache()
    assert (os.environ["TRITON_CACHE_DIR"], caplog.text) == (str(tmp_path / "usable"), "")

    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/under-a-file")
    ensure_writable_kernel_cache()
    assert Path(os.environ["TRITON_CACHE_DIR"]).parent == tmp_path
    assert "compiled anew" in caplog.text


@pytest.mark.slow
def test_a_seed_repeats_the_samples_of_requests_that_have_none(launch_scripted):
    def seeds(server):
        body = {"inputs": "say(x)", "parameters": {"do_sample": True, "details": True}}
        return [server.wait_until_ready().ok("/generate", body)["details"]["seed"] for _ in range(2)]

    first, second = map(seeds, [launch_scripted("--seed", 0), launch_scripted("--seed", 0)])
    assert first == second
    assert first[0] != first[1]


def test_a_server_that_is_ready_needs_no_file(launch_scripted, scripted_folder, tmp_path):
    server = launch_scripted(model=shutil.copytree(scripted_folder, tmp_path / "model")).wait_until_ready()
    shutil.rmtree(tmp_path / "model")

    chat = server.ok("/v1/chat/completions", {"messages": [{"role": "user", "content": "say(Hello)"}]})
    grammar = {"type": "regex", "value": "b+"}
    bound = server.ok("/generate", {"inputs": "say(a) say(bb)", "parameters": {"grammar": grammar}})

    assert (chat["choices"][0]["message"]["content"], bound["generated_text"]) == ("Hello", "bb")


def test_a_template_that_cannot_compile_is_named_at_the_start(launch_scripted, scripted_folder, tmp_path):
    folder = shutil.copytree(scripted_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages | no_such_filter }}")

    log = launch_scripted(model=folder).wait_until_ready().log

    assert "chat_template.jinja" in log and "no_such_filter" in log
