"""A program, a command line or a manifest that was written for the release still works."""

import json
import pkgutil
import socket

import pytest

import scripted
from released import RECORDS, commands_of, flags_of, signature_of
from servers import Server, wait_until

SIGNATURES = json.loads((RECORDS / "signatures.json").read_text())
FLAGS = json.loads((RECORDS / "flags.json").read_text())
COMMANDS = list(dict.fromkeys(key.partition(": ")[0] for key in FLAGS))
# A running server reports these defaults, so they are held there and the parser may leave them open.
LIMITS = {
    "max_concurrent_requests": 128,
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_client_batch_size": 4,
    "validation_workers": 2,
}
PROMPT = {"inputs": "say(Hi)"}
ROUTES = {
    "/": PROMPT,
    "/generate": PROMPT,
    "/generate_stream": PROMPT,
    "/tokenize": PROMPT,
    "/v1/completions": {"prompt": "say(Hi)"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "say(Hi)"}]},
}
GET_ROUTES = ("/", "/health", "/ping", "/info", "/metrics", "/v1/models", "/docs", "/api-doc/openapi.json")
# TGI's flags that the release accepted without effect. It read them apart from those in flags.json.
TGI_SWITCHES = ("trust-remote-code", "disable-custom-kernels", "disable-usage-stats", "disable-crash-reports")
TGI_VALUES = {
    "waiting-served-ratio": "0.3",
    "max-waiting-tokens": "20",
    "cuda-graphs": "1,2,4",
    "speculate": "0",
    "usage-stats": "off",
    "prometheus-port": "0",
    "otlp-service-name": "tgi",
    "shard-uds-path": "/tmp/text-generation-server",
    "watermark-gamma": "0.5",
    "watermark-delta": "2",
    "max-image-fetch-size": "1000",
}


def split_at_keywords(signature):
    index = signature.index("*") if "*" in signature else len(signature)
    return signature[:index], signature[index + 1 :]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_name_takes_the_calls_that_it_took(name):
    public = pkgutil.resolve_name(name)
    if SIGNATURES[name] is None:  # An attribute, which only has to exist.
        return
    old_positional, old_keywords = split_at_keywords(SIGNATURES[name])
    positional, keywords = split_at_keywords(signature_of(public))

    assert positional[: len(old_positional)] == old_positional
    added = {*positional[len(old_positional) :], *keywords}
    assert set(old_keywords) <= added
    assert [each for each in added - set(old_keywords) if "=" not in each and not each.startswith("*")] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_the_flags_and_variables_that_it_took(name):
    flags = flags_of(commands_of(name.split()[0])[name])
    released = {key.partition(": ")[2]: old for key, old in FLAGS.items() if key.startswith(f"{name}: ")}

    assert released.keys() <= flags.keys()
    assert [flag for flag in flags.keys() - released.keys() if flags[flag]["required"]] == []
    for flag, old in released.items():
        new = flags[flag]
        assert set(old.get("variables", ())) <= set(new["variables"]), flag
        assert not new["choices"] or set(old.get("choices", ())) <= set(new["choices"]), flag
        assert new["switch"] == old["switch"], flag
        assert new["repeats"] >= old["repeats"], flag
        assert new["required"] <= old["required"], flag
        assert new["min"] is None or new["min"] <= old["min"], flag
        assert new["max"] is None or new["max"] >= old["max"], flag
        if "default" in old and flag.removeprefix("--").replace("-", "_") not in LIMITS:
            assert new["default"] == old["default"], flag


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.write_folder(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def collector():
    """An address of our own, for the flags that name one."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()


@pytest.fixture(scope="module")
def server(folder, collector):
    host, port = collector
    values = TGI_VALUES | {"otlp-endpoint": f"http://{host}:{port}", "master-addr": host, "master-port": port}
    flags = [f"--{name}={value}" for name, value in values.items()] + [f"--{name}" for name in TGI_SWITCHES]
    with Server("--model-id", folder, *flags, "--env", "-e", command=scripted.SERVE) as server:
        yield server


@pytest.mark.parametrize(("path", "body"), [*ROUTES.items(), *((path, None) for path in GET_ROUTES)])
def test_a_route_answers_under_all_of_tgis_flags(server, path, body):
    assert server.request(path, body).status == 200


def test_the_default_limits_are_those_released(server):
    assert server.ok("/info").items() >= LIMITS.items()


def test_the_launcher_reads_the_variables_that_have_no_flag_of_ours(folder, tmp_path):
    variables = {name.upper().replace("-", "_"): value for name, value in TGI_VALUES.items()}
    variables |= {name.upper().replace("-", "_"): "true" for name in TGI_SWITCHES}
    variables |= {
        "MODEL_ID": str(folder),
        "HOSTNAME": "127.0.0.1",
        "COMPUTE_TYPE": "1-card",
        "DOCKER_LABEL": "sha-1",
        "LOG_LEVEL": "debug",
        "TRITON_CACHE_DIR": str(tmp_path / "kernels"),
    }

    with Server(env=variables, command=scripted.LAUNCHER) as server:
        assert server.request("/generate", PROMPT).headers["x-compute-type"] == "1-card"
        assert server.ok("/info")["docker_label"] == "sha-1"
        assert f"http://127.0.0.1:{server.port}" in server.log
        wait_until(lambda: "DEBUG" in server.log, "a request is logged at the debug level")
        assert "--watermark-gamma" in server.log
        assert (tmp_path / "kernels").is_dir()
