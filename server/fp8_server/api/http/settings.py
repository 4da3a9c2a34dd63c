"""How the HTTP side is set up. Importing this is cheap."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from fp8_server.conventions import TGI, Conventions
from fp8_server.engine.options import OURS, Flag


@dataclass(frozen=True, slots=True)
class Settings:
    model_id: str
    max_input_tokens: Annotated[int | None, Flag("Limits", "The most tokens of a prompt.", least=1)] = None
    max_concurrent_requests: Annotated[int, Flag("Requests", "Running and queued sequences.", least=1)] = 128
    max_best_of: Annotated[int, Flag("Requests", "The largest best_of.", least=1)] = 2
    max_stop_sequences: Annotated[int, Flag("Requests", "Stop strings per request.", least=0)] = 4
    max_top_n_tokens: Annotated[int, Flag("Requests", "Alternatives listed per token.", least=0)] = 5
    max_client_batch_size: Annotated[int, Flag("Requests", "Prompts per request.", least=1)] = 4
    payload_limit: Annotated[int, Flag("Requests", "Bytes per request body.", least=1)] = 2_000_000
    max_queued_tokens: Annotated[int, Flag("Requests", "Prompt tokens that may wait.", prefix=OURS, least=1)] = (
        4_000_000
    )
    validation_workers: Annotated[int, Flag("Requests", "Threads for tokenizing, templates and schemas.", least=1)] = 2
    prefill_logprobs: Annotated[bool, Flag("Requests", "Score TGI's prompts.", name="enable-prefill-logprobs")] = False
    grammars: Annotated[bool, Flag("Requests", "Refuse grammars and tools.", name="disable-grammar-support")] = True
    seed: Annotated[int | None, Flag("Requests", "Seeds the requests that bring no seed.", prefix=OURS)] = None
    engine_timeout: Annotated[
        int, Flag("Serving", "Seconds until a silent engine counts as stuck. 0 is never.", prefix=OURS, least=0)
    ] = 60
    access_log: Annotated[bool, Flag("Serving", "Log no line per request.", name="no-access-log", prefix=OURS)] = True
    otlp_endpoint: Annotated[str | None, Flag("Serving", "Send traces to this collector.", "URL")] = None
    otlp_service_name: Annotated[str | None, Flag("Serving", "The service's name in traces.", "NAME")] = None
    termination_seconds: Annotated[
        int, Flag("Serving", "Seconds to finish requests after SIGTERM.", name="graceful-termination-timeout", least=0)
    ] = 90
    special_tokens_in_messages: Annotated[
        bool, Flag("Replies", "Read special tokens' text in messages as those tokens.", prefix=OURS)
    ] = False
    conventions: Conventions = TGI  # As --logprobs-mode, --generation-config and --reasoning-parser have changed them.
    served_model_names: tuple[str, ...] = ()
    chat_template: str | None = None  # Jinja text, in place of the checkpoint's.
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config_folder: str | None = None  # Its generation_config.json takes the place of the checkpoint's.
    override_generation_config: dict[str, Any] = field(default_factory=dict)  # Wins, under either conventions.
    tool_call_parser: str | None = None  # By vLLM's name. None finds the format from the template.
    reasoning_parser: str | None = None  # Likewise.
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # Any of them will do. Without one, none is needed.
    admin_keys: tuple[str, ...] = field(default=(), repr=False)  # For the routes that change weights.
    weight_sources: tuple[str, ...] = ()  # Absolute folders, patterns of hub ids, and tcp://HOST.
    update_seconds: float = 300  # How long a trainer may be silent in the middle of an update.
    cors_origins: tuple[str, ...] = ("*",)
    compute_type: str | None = None
    docker_label: str | None = None
    replica: str | None = None  # Labels the metrics, where several servers share an address.
    max_held_bytes: int = 512_000_000  # Of the large bodies of all open requests.
    stall_seconds: float = 30  # How long a client may send nothing of its body, or read nothing of our reply.
    idle_seconds: int = 75  # Until a request's headers are in. Longer than load balancers keep an idle connection.
    keep_alive_seconds: float = 15  # Between comments on an idle stream.

    @property
    def model_name(self) -> str:
        """What replies and metrics call the model."""
        return self.served_model_names[0] if self.served_model_names else self.model_id


def installed_version() -> str:
    from importlib import metadata  # Slow, so not before the engine's process has been started.

    try:
        return metadata.version("fp8-server")
    except metadata.PackageNotFoundError:
        return "0+source"  # Run from a source tree that is not installed.
