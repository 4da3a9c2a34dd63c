"""`fp8-server serve`, which is also `text-generation-launcher`."""

import ipaddress
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8_server.api.http.settings import Settings
from fp8_server.cli import flags, logs, tgi_flags
from fp8_server.cli.flags import count, option
from fp8_server.engine.options import EngineOptions, Rendezvous
from fp8_server.engine.workers import launch

logger = logging.getLogger(__name__)

LAUNCHER = "text-generation-launcher"
TAKES_TGI_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True}

_MAX_DEFAULT_BATCH_SIZE = 512
_SEND_BUFFER_BYTES = 256 * 1024  # The kernel's own limit would hide a stalled reader for megabytes of tokens.


@dataclass(frozen=True, slots=True)
class SetUp:
    """What the flags and their variables ask for, once checked."""

    options: EngineOptions
    settings: Settings
    local_ranks: int
    hostname: str | None
    port: int
    set_up_logging: Callable[[], None]
    notes: list[str]  # For the log.


def _read_flags(
    context: typer.Context,
    model_id: flags.ModelId,
    revision: flags.Revision = None,
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    huggingface_hub_cache: flags.HubCache = None,
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    weight_only: flags.WeightOnly = False,
    num_shard: Annotated[int | None, count("Model", "NUM_SHARD", "Split the model among this many GPUs.")] = None,
    sharded: Annotated[str | None, option("Model", "SHARDED", "true uses every GPU.", hidden=True)] = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_input_tokens: Annotated[
        int | None, count("Limits", "MAX_INPUT_TOKENS", "The longest prompt. By default, the total less one.")
    ] = None,
    max_input_length: Annotated[int | None, count("Limits", "MAX_INPUT_LENGTH", "The old name.", hidden=True)] = None,
    max_batch_prefill_tokens: Annotated[
        int | None, count("Limits", "MAX_BATCH_PREFILL_TOKENS", "Prompt tokens per step. Longer prompts are chunked.")
    ] = None,
    max_batch_total_tokens: Annotated[
        int | None, count("Limits", "MAX_BATCH_TOTAL_TOKENS", "The KV cache's size. By default, from free memory.")
    ] = None,
    max_batch_size: Annotated[
        int | None, count("Limits", "MAX_BATCH_SIZE", "Sequences per step. By default, all admitted, up to 512.")
    ] = None,
    cuda_memory_fraction: flags.MemoryFraction = 1.0,
    no_prefix_caching: Annotated[
        bool, option("Limits", "FP8_SERVER_NO_PREFIX_CACHING", "Compute every prompt anew.", "--no-prefix-caching")
    ] = False,
    max_concurrent_requests: Annotated[
        int, count("Requests", "MAX_CONCURRENT_REQUESTS", "Running and queued sequences. More get a 429.")
    ] = 128,
    max_best_of: Annotated[int, count("Requests", "MAX_BEST_OF", "The largest best_of.")] = 2,
    max_stop_sequences: Annotated[int, count("Requests", "MAX_STOP_SEQUENCES", "Stop strings per request.", 0)] = 4,
    max_top_n_tokens: Annotated[int, count("Requests", "MAX_TOP_N_TOKENS", "Alternatives listed per token.", 0)] = 5,
    max_client_batch_size: Annotated[int, count("Requests", "MAX_CLIENT_BATCH_SIZE", "Prompts per request.")] = 4,
    payload_limit: Annotated[int, count("Requests", "PAYLOAD_LIMIT", "Bytes per request body.")] = 2_000_000,
    validation_workers: Annotated[
        int, count("Requests", "VALIDATION_WORKERS", "Threads for tokenizing, templates and schemas.")
    ] = 2,
    enable_prefill_logprobs: Annotated[
        bool,
        option("Requests", "ENABLE_PREFILL_LOGPROBS", "Let /generate score prompts.", "--enable-prefill-logprobs"),
    ] = False,
    disable_grammar_support: Annotated[
        bool, option("Requests", "DISABLE_GRAMMAR_SUPPORT", "Refuse grammars and tools.", "--disable-grammar-support")
    ] = False,
    hostname: Annotated[
        str | None,
        typer.Option(
            help="The address to listen on: 127.0.0.1 for serve, 0.0.0.0 for the launcher.",
            metavar="IP",
            rich_help_panel="Serving",
        ),
    ] = None,
    port: Annotated[
        int, option("Serving", "PORT", "0 takes a free one.", "--port", "-p", min=0, max=65535, metavar="N")
    ] = 3000,
    api_key: Annotated[str | None, option("Serving", "API_KEY", "Require this bearer token.", metavar="KEY")] = None,
    cors_allow_origin: Annotated[
        list[str] | None, option("Serving", "CORS_ALLOW_ORIGIN", "May be repeated. By default, any.", metavar="URL")
    ] = None,
    json_output: Annotated[bool, option("Serving", "JSON_OUTPUT", "Log JSON lines.", "--json-output")] = False,
    graceful_termination_timeout: Annotated[
        int, count("Serving", "GRACEFUL_TERMINATION_TIMEOUT", "Seconds for requests to finish after SIGTERM.", 0)
    ] = 90,
    version: flags.Version = False,
) -> SetUp:
    notes = tgi_flags.review(context.args, (flag for param in context.command.params for flag in param.opts))
    if max_input_tokens and max_input_length:
        raise ValueError("--max-input-tokens and --max-input-length are one limit. Set only --max-input-tokens.")
    max_input_tokens = max_input_tokens or max_input_length
    _check_token_limits(max_input_tokens, max_total_tokens, max_batch_total_tokens)
    flags.check_memory_fraction(cuda_memory_fraction)
    # typer takes an empty variable for an absent one, and a secret that failed to load must not open the server.
    if not api_key and "" in (api_key, os.environ.get("API_KEY")):
        raise ValueError("--api-key is empty. Give a key, or leave out the flag and API_KEY to serve without one.")

    rendezvous = launch.torchrun_rendezvous()
    local_ranks = _count_local_ranks(num_shard, sharded, rendezvous)
    options = EngineOptions(
        model_id,
        revision=revision,
        hub_cache=flags.find_hub_cache(model_id, huggingface_hub_cache),
        device=device,
        dtype=dtype,
        quantize=quantize,
        backend=backend,
        weight_only=weight_only,
        kv_cache_dtype=kv_cache_dtype,
        max_total_tokens=max_total_tokens,
        max_batch_prefill_tokens=max_batch_prefill_tokens or EngineOptions(model_id).max_batch_prefill_tokens,
        max_batch_total_tokens=max_batch_total_tokens,
        max_batch_size=max_batch_size or min(max_concurrent_requests, _MAX_DEFAULT_BATCH_SIZE),
        cuda_memory_fraction=cuda_memory_fraction,
        prefix_caching=not no_prefix_caching,
        rendezvous=rendezvous,
    )
    origins = [origin.strip() for entry in cors_allow_origin or ["*"] for origin in entry.split(",")]
    settings = Settings(
        model_id,
        max_input_tokens=max_input_tokens,
        max_concurrent_requests=max_concurrent_requests,
        max_best_of=max_best_of,
        max_stop_sequences=max_stop_sequences,
        max_top_n_tokens=max_top_n_tokens,
        max_client_batch_size=max_client_batch_size,
        payload_limit=payload_limit,
        validation_workers=validation_workers,
        prefill_logprobs=enable_prefill_logprobs,
        grammars=not disable_grammar_support,
        api_key=api_key,
        cors_origins=tuple(origins),
        compute_type=os.environ.get("COMPUTE_TYPE"),
        docker_label=os.environ.get("DOCKER_LABEL"),
        termination_seconds=graceful_termination_timeout,
    )
    return SetUp(options, settings, local_ranks, hostname, port, _logging_set_up(json_output), notes)


@wraps(_read_flags, assigned=["__annotations__"])  # typer finds the flags in the wrapped signature.
def serve(context: typer.Context, **values: Any) -> None:
    """Serve a model over HTTP, with TGI's API and OpenAI's. TGI's other flags are accepted too."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # While loading there is nothing to drain.
    _logging_set_up(values["json_output"])()  # First, so that a bad flag is reported in the format asked for.
    set_up = _read_flags(context, **values)
    for note in set_up.notes:
        logger.info(note)
    options = set_up.options
    ensure_writable_kernel_cache()
    if options.rendezvous and options.rendezvous.rank:
        launch.run_follower(options)
    address = listening_address(set_up.hostname, as_launcher=context.info_name == LAUNCHER)
    with (
        _bind(address, set_up.port) as listener,
        launch.engine_processes(options, set_up.local_ranks, set_up.set_up_logging) as engine,
    ):
        # Only now, so that FastAPI is imported while the engine imports torch.
        from fp8_server.api.http import server
        from fp8_server.api.protocols import ROUTES

        status = server.serve(engine, listener, set_up.settings, ROUTES)
    raise typer.Exit(status)


def set_up_from(values: Mapping[str, Any]) -> SetUp:
    """Read flags that come from a config file, as `{"model-id": ...}`, the way the command line's are read."""
    app = typer.Typer(add_completion=False)
    app.command(context_settings=TAKES_TGI_FLAGS)(_read_flags)
    command = typer.main.get_command(app)
    switches = {flag for param in command.params if getattr(param, "is_flag", False) for flag in param.opts}
    arguments = []
    for name, value in values.items():
        if value is None:
            continue
        if (flag := f"--{name}") not in switches:
            arguments += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
        elif str(value).lower() == "true":
            arguments.append(flag)
        elif str(value).lower() != "false":
            raise ValueError(f"{flag} is a switch, so it takes true or false, not {value!r}.")
    try:
        return command.main(arguments, "fp8-server serve", standalone_mode=False)
    except typer.BadParameter as error:
        raise ValueError(error.format_message()) from None


def _logging_set_up(as_json: bool) -> Callable[[], None]:
    return partial(logs.set_up_logging, logs.level_from_environment(), as_json)


def _count_local_ranks(num_shard: int | None, sharded: str | None, rendezvous: Rendezvous | None) -> int:
    """How many ranks this command has to start."""
    sharded = sharded and sharded.lower()
    if sharded not in (None, "true", "false"):
        raise ValueError("--sharded must be true or false.")
    if rendezvous:
        if num_shard not in (None, rendezvous.size):
            raise ValueError(f"torchrun started {rendezvous.size} ranks, but --num-shard is {num_shard}. Leave it out.")
        return 1
    if sharded == "true" and num_shard is None:
        import torch

        num_shard = torch.cuda.device_count()
    if sharded and (sharded == "true") != ((num_shard or 1) > 1):
        raise ValueError(f"--sharded is {sharded}, but there are {num_shard} GPUs to use. Set only --num-shard.")
    return num_shard or 1


def _check_token_limits(max_input: int | None, max_total: int | None, max_batch_total: int | None) -> None:
    if max_input and max_total and max_input >= max_total:
        raise ValueError(f"--max-input-tokens ({max_input}) must be less than --max-total-tokens ({max_total}).")
    if max_total and max_batch_total and max_total > max_batch_total:
        raise ValueError(
            f"--max-total-tokens ({max_total}) must not exceed --max-batch-total-tokens ({max_batch_total})."
        )


def ensure_writable_kernel_cache() -> None:
    """The image keeps compiled kernels on its volume, which may be read-only or another user's."""
    if not (folder := os.environ.get("TRITON_CACHE_DIR")):
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="triton-")
        logger.warning(
            "Kernels are compiled anew at each start, since %s cannot be written (%s). Change TRITON_CACHE_DIR.",
            folder,
            error.strerror,
        )


def listening_address(hostname: str | None, as_launcher: bool) -> str:
    if as_launcher:
        hostname = hostname or os.environ.get("HOSTNAME") or "0.0.0.0"
    elif hostname in (None, "localhost"):
        hostname = "127.0.0.1"
    try:
        return str(ipaddress.ip_address(hostname or ""))
    except ValueError:
        if not as_launcher:
            raise ValueError(f"--hostname must be an IP address, such as 0.0.0.0, not {hostname!r}.") from None
        # Docker and Kubernetes set HOSTNAME to the container's name.
        logger.info("The hostname %r is not an IP address, so the server listens on 0.0.0.0.", hostname)
        return "0.0.0.0"


def _bind(address: str, port: int) -> socket.socket:
    """Find out now if the port is taken. It refuses connections until it is listened on, once the engine is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    try:
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"Cannot listen on {address}:{port}: {error.strerror}. Change --port or --hostname.") from None
    return listener
