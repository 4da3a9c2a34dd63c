import os
import shlex
from pathlib import Path

import pytest

from fp8_server.cli.serving import vllm_flags
from fp8_server.cli.serving.set_up import flag_reader, set_up_from
from fp8_server.conventions import OPENAI, TGI


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def read(line):
    return flag_reader().main(shlex.split(line), "serve", standalone_mode=False)


@pytest.mark.parametrize(
    ("vllms", "tgis"),
    [
        ("--host 0.0.0.0 -tp 2", "--hostname 0.0.0.0 --num-shard 2"),
        ("--tensor_parallel_size=4 --max_num_seqs 7", "--num-shard 4 --max-batch-size 7"),
        (
            "--max-model-len 32K --max-num-batched-tokens 1.5k",
            "--max-total-tokens 32768 --max-batch-prefill-tokens 1500",
        ),
        ("--max-model-len -1 --max-model-len auto -q modelopt --enable-prefix-caching", ""),
        ("--gpu-memory-utilization 0.9 --max-logprobs 3", "--cuda-memory-fraction 0.9 --max-top-n-tokens 3"),
        ("--kv-cache-dtype fp8 --dtype half", "--kv-cache-dtype fp8_e4m3fn --dtype float16"),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'""",
            "--speculate 4 --drafter ngram",
        ),
        ("--speculative_config.method qwen3_next_mtp --spec-tokens=2", "--speculate 2 --drafter mtp"),
        ("--speculative-model org/a_b --num-speculative-tokens 5", "--speculate 5 --drafter org/a_b"),
        ("--quantization fp8 --download-dir /d_1", "--quantize fp8 --huggingface-hub-cache /d_1"),
        ("--no-enable-prefix-caching --disable-uvicorn-access-log", "--no-prefix-caching --no-access-log"),
        ("--otlp-traces-endpoint grpc://127.0.0.1:1", "--otlp-endpoint grpc://127.0.0.1:1"),
        (
            "--api-key a b --served-model-name c d",
            "--api-key a --api-key b --served-model-name c --served-model-name d",
        ),
        (
            """--enable-lora --lora-modules a=/x '{"name": "b", "path": "/y,z"}' c=org/c@v2""",
            """--lora-adapters a=/x --lora-adapters '{"path": "/y,z", "name": "b"}' --lora-adapters ' c=org/c@v2,'""",
        ),
        ("--enable-lora", "--max-loras 8"),
        ("--enable-auto-tool-choice --trust-remote-code -pp 1 --swap-space 4 --load-format=auto", ""),
    ],
)
def test_vllms_command_line_sets_what_tgis_would(vllms, tgis):
    given = read(f"org/model {vllms}")
    wanted = read(f"--model-id org/model --conventions openai --port 8000 {tgis}")
    for part in ("options", "settings", "local_ranks", "hostname", "port"):
        assert getattr(given, part) == getattr(wanted, part)


@pytest.mark.parametrize(
    ("line", "conventions", "port"),
    [
        ("m", OPENAI, 8000),
        ("--model m", OPENAI, 8000),
        ("--trust-remote-code m", OPENAI, 8000),
        ("--enable-chunked-prefill --port 3000 m --conventions tgi", TGI, 3000),
        ("--model-id m", TGI, 3000),
    ],
)
def test_the_form_of_the_command_line_picks_the_conventions_and_the_log_states_them(line, conventions, port):
    set_up = read(line)
    assert (set_up.options.model_id, set_up.settings.conventions, set_up.port) == ("m", conventions, port)
    for limit in ("max_concurrent_requests", "max_top_n_tokens", "max_client_batch_size", "max_queued_tokens"):
        assert getattr(set_up.settings, limit) == getattr(conventions, limit)
    assert any(f"the {conventions.name} conventions" in note for note in set_up.notes)


def test_the_log_says_that_mtp_reads_no_other_checkpoint():
    set_up = read("m --spec-method mtp --spec-model org/head --spec-tokens 2")

    assert set_up.options.drafter == "mtp"
    assert any("model has no effect" in note for note in set_up.notes)


def test_flags_and_variables_win_over_the_conventions(environment):
    environment.update(MAX_CONCURRENT_REQUESTS="128", FP8_SERVER_NO_PREFIX_CACHING="true", MODEL_ID="other")
    set_up = read("m --logprobs-mode processed_logprobs --generation-config vllm --enable-prefix-caching")
    conventions = set_up.settings.conventions
    assert (conventions.raw_logprobs, conventions.checkpoint_sampling) == (False, False)
    assert (set_up.settings.max_concurrent_requests, set_up.options.prefix_caching) == (128, True)
    assert set_up.options.model_id == "m"


def test_a_chat_template_is_a_file_or_its_text(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}é", encoding="utf-8-sig")
    for given in (tmp_path / "t.jinja", "'{{ messages }}é'"):
        assert read(f"m --chat-template {given}").settings.chat_template == "{{ messages }}é"


def test_a_config_file_gives_json_flags_as_mappings_and_switches_either_way():
    values = {"model": "m", "default-chat-template-kwargs": {"enable_thinking": False}, "enable-prefix-caching": False}
    set_up = set_up_from(values | {"enable-auto-tool-choice": True, "max-model-len": 99})
    assert set_up.settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert (set_up.options.prefix_caching, set_up.options.max_total_tokens) == (False, 99)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "Name the model"),
        ("m s3cret", "neither the model nor a flag's value"),
        ("--model-id m --api-key my s3cret", "named twice"),
        ("m --pipeline-parallel-size 2", "--tensor-parallel-size"),
        ("m --enable-sleep-mode", "--enable-weight-updates"),
        ("m --enable-weight-updates", "needs --admin-key or --api-key"),
        ("m --admin-key s3cret", "Add --enable-weight-updates"),
        ("m --enable-weight-updates --api-key s3cret --weight-source /nowhere/x/y", "not a folder"),
        ("m --lora-modules a=x a=y", "Two models are named 'a'"),
        ("m --lora-modules m=x", "Two models are named 'm'"),
        ("m --lora-modules a=", "names no adapter"),
        ("m --speculative-config.method ngram", "needs num_speculative_tokens"),
        ("m --spec-method medusa --spec-tokens 2", "'medusa' is not supported"),
        ("m --spec-method eagle3 --spec-tokens 2", "needs a model"),
        ("m --speculative-config.rejection_sample_method synthetic --spec-tokens 2", "rejection_sample_method"),
        ("m --speculative-config [3]", "takes a JSON object"),
        ("m --hf-token s3cret", "HF_TOKEN"),
        ("m --enable-chunked-prefill=false", "cannot be turned off"),
        ("m --max-model-length 9", "Did you mean --max-model-len"),
        ("m --max-model-len", "needs a value"),
        ("m --chat-template /nowhere.jinja", "--chat-template takes"),
        ("m --generation-config /nowhere", "--generation-config takes"),
        ("m --default-chat-template-kwargs {a:1}", "not valid JSON"),
        ("m --override-generation-config []", "takes a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_that_says_what_to_do(line, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        read(line)
    assert "s3cret" not in str(caught.value)


def test_the_docs_name_each_flag_that_is_not_honoured():
    text = (Path(__file__).parents[3] / "docs/migrating-from-vllm.md").read_text()
    names = [*vllm_flags.ACCEPTED_SWITCHES, *vllm_flags.IGNORED, *vllm_flags.LIMITED, *vllm_flags.REFUSED]
    assert [name for name in names if f"`--{name}`" not in text] == []
