"""Several engines behind one address, as a Ray Serve application. Needs the `ray` extra."""

import gc
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.config import BackpressureConfig

from fp8_server.api.http.app import create_app
from fp8_server.api.http.server import prepare_process, tracing
from fp8_server.api.http.service import Service
from fp8_server.api.protocols import ROUTES
from fp8_server.cli.secrets import tidy_hub_token
from fp8_server.cli.serve import ensure_writable_kernel_cache
from fp8_server.cli.serving.set_up import SetUp, set_up_from
from fp8_server.engine.workers.launch import engine_processes
from fp8_server.text.vocabulary import Vocabulary

__all__ = ["build"]

logger = logging.getLogger(__name__)

# Ray sends a replica more than it has slots for, so that a full one refuses at once and still answers /health.
_SPARE_REQUESTS = 32
# For each proxy. Every request passes through this queue, so it has to hold a burst.
_MAX_QUEUED_REQUESTS = 1024
# Ray goes on sending requests to a replica until three checks have failed.
_HEALTH_CHECK_SECONDS = 1
_NOT_FOR_REPLICAS = {
    "hostname": "Ray's proxy listens. Set http_options.host",
    "port": "Ray's proxy listens. Set http_options.port",
    "sharded": "Ray has to know how many GPUs to reserve. Set num-shard",
    "version": "it starts no server. Leave it out",
    "help": "it starts no server. Leave it out",
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds flags of `fp8-server serve`, by name. They are checked here, before any replica is placed."""
    flags = {name.lstrip("-").replace("_", "-"): value for name, value in args.items()}
    for name, reason in _NOT_FOR_REPLICAS.items():
        if name in flags:
            raise ValueError(f"`{name}` does not apply to replicas: {reason}.")
    set_up = set_up_from(flags)
    if set_up.options.weight_updates:
        raise ValueError("`enable-weight-updates` does not apply to replicas: a change would reach only one of them.")
    device = "cuda" if set_up.options.device == "auto" else set_up.options.device
    if device not in ("cpu", "cuda"):
        raise ValueError(f"Ray chooses each replica's GPUs, so `device` must be cuda or cpu, not {device!r}.")
    gpus = set_up.local_ranks if device == "cuda" else 0
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="Replica",
        ray_actor_options={"num_gpus": gpus, "num_cpus": 1 + set_up.local_ranks},
        max_ongoing_requests=set_up.settings.max_concurrent_requests + _SPARE_REQUESTS,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        backpressure_config=BackpressureConfig(status_code=429),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=set_up.settings.termination_seconds,
    )
    return deployment.bind(replace(set_up, options=replace(set_up.options, device=device)), gpus)


class _Replica:
    """What `fp8-server serve` runs, less the socket and the signals. Ray calls these methods on one event loop."""

    def __init__(self, set_up: SetUp, gpus: int) -> None:
        self._resources = ExitStack()
        tidy_hub_token()
        set_up.set_up_logging()
        for note in set_up.notes:
            logger.info(note)
        # ray_actor_options in a config file replace all of ours, and replicas without GPUs would share the first.
        if gpus and (given := len(ray.get_gpu_ids())) < gpus:
            raise ValueError(
                f"Ray gave this replica {given} GPUs of {gpus}. Put num_gpus: {gpus} in ray_actor_options."
            )
        ensure_writable_kernel_cache()
        prepare_process()
        settings = replace(set_up.settings, replica=serve.get_replica_context().replica_id.unique_id)
        with ExitStack() as stack:
            engine = stack.enter_context(engine_processes(set_up.options, set_up.local_ranks, set_up.set_up_logging))
            self._trace = stack.enter_context(tracing(settings))
            info = engine.wait_until_ready()
            self._service = stack.enter_context(closing(Service(engine, info, Vocabulary(info.folder), settings)))
            self._engine = engine
            self._resources = stack.pop_all()

    async def __serve_build_asgi_app__(self) -> FastAPI:
        self._engine.listen(
            self._service.dispatcher.on_report, self._on_engine_loss, self._service.settings.engine_timeout
        )
        app = create_app(self._service, ROUTES, self._trace)
        gc.freeze()  # Or each full collection would walk every imported module, and pause all streams.
        return app

    async def check_health(self) -> None:
        if reason := self._service.dispatcher.closed_because:
            raise RuntimeError(f"This replica cannot serve: {reason}.")

    def __del__(self) -> None:
        """Ray calls this once the open requests have finished."""
        self._resources.close()

    def _on_engine_loss(self, reason: str, details: str) -> None:
        logger.error("%s Ray will replace this replica.", details)
        self._service.dispatcher.close(reason)
