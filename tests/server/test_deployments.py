"""What the Ray builder asks Ray for, and whether the files in deploy/ agree with the flags. Nothing is started."""

import warnings
from pathlib import Path

import pytest
import yaml

from fp8_server.cli.serving.set_up import set_up_from

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of Ray's use of pydantic.
    from fp8_server.replicas import build

DEPLOY = Path(__file__).parents[2] / "deploy"


def deployment(**args):
    return build({"model-id": "acme/model"} | args)._bound_deployment


@pytest.mark.parametrize(
    ("args", "gpus", "device"),
    [({}, 1, "cuda"), ({"num_shard": 4}, 4, "cuda"), ({"device": "cpu", "num-shard": 2}, 0, "cpu")],
)
def test_a_replica_reserves_a_gpu_for_each_rank_and_never_falls_back_to_the_cpu(args, gpus, device):
    built = deployment(**args)

    assert built.ray_actor_options["num_gpus"] == gpus
    assert built.init_args[0].options.device == device


def test_rays_limits_follow_the_flags_and_its_queue_is_bounded():
    config = deployment(max_concurrent_requests=500, graceful_termination_timeout=7)._deployment_config

    assert 500 < config.max_ongoing_requests < 1000
    assert config.max_queued_requests > 0  # Ray's default is -1, for no bound.
    assert config.backpressure_config.status_code == 429
    assert config.graceful_shutdown_timeout_s == 7


def test_args_are_read_as_flags_and_win_over_variables(monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    monkeypatch.setenv("MAX_BEST_OF", "9")

    set_up = deployment(
        max_best_of=3,
        weight_only=True,
        no_prefix_caching=False,
        enable_prefill_logprobs="true",
        revision=None,
        cors_allow_origin=["https://a.example", "https://b.example"],
        trust_remote_code=True,
    ).init_args[0]

    options, settings = set_up.options, set_up.settings
    assert (options.weight_only, options.prefix_caching, options.revision) == (True, True, None)
    assert (settings.api_keys, settings.max_best_of, settings.prefill_logprobs) == (("secret",), 3, True)
    assert settings.cors_origins == ("https://a.example", "https://b.example")
    assert "--trust-remote-code has no effect" in set_up.notes[0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model-id": None}, "--model-id"),
        ({"max-total-token": 8}, "Did you mean --max-total-tokens"),
        ({"num-shard": 0}, "--num-shard"),
        ({"quantize": "awq"}, "Use fp8"),
        ({"max-input-tokens": 9, "max-total-tokens": 8}, "must be less than"),
        ({"weight-only": "maybe"}, "true or false"),
        ({"api-key": ""}, "is empty"),
        ({"port": 80}, "http_options.port"),
        ({"sharded": True}, "Set num-shard"),
        ({"enable-weight-updates": True, "api-key": "key"}, "would reach only one"),
        ({"device": "cuda:1"}, "must be cuda or cpu"),
    ],
)
def test_bad_args_are_refused_before_a_replica_starts(args, message):
    with pytest.raises(ValueError, match=message):
        deployment(**args)


def test_the_ray_config_adds_replicas_before_they_are_full():
    (application,) = yaml.safe_load((DEPLOY / "ray-serve.yaml").read_text())["applications"]
    (overrides,) = application["deployments"]
    built = build(application["args"])._bound_deployment

    assert overrides["name"] == built.name
    slots = built.init_args[0].settings.max_concurrent_requests
    assert overrides["autoscaling_config"]["target_ongoing_requests"] < slots


def test_the_kubernetes_manifest_fits_its_flags():
    workload, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (port,) = container["ports"]
    set_up = set_up_from(dict(flag.removeprefix("--").split("=") for flag in container["args"]))

    assert container["resources"]["limits"]["nvidia.com/gpu"] == set_up.local_ranks
    assert port["containerPort"] == set_up.port
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": port["name"]}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + set_up.settings.termination_seconds
