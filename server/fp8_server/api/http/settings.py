"""How the HTTP side is set up. Importing this is cheap."""

from dataclasses import dataclass, field
from importlib import metadata


@dataclass(frozen=True, slots=True)
class Settings:
    model_id: str
    max_input_tokens: int | None = None  # None is one less than the engine's max_total_tokens.
    max_concurrent_requests: int = 128
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 4
    payload_limit: int = 2_000_000
    validation_workers: int = 2
    prefill_logprobs: bool = False
    grammars: bool = True
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ("*",)
    compute_type: str | None = None
    docker_label: str | None = None
    replica: str | None = None  # Labels the metrics, where several servers share an address.
    termination_seconds: float = 90
    max_queued_tokens: int = 4_000_000  # Prompt tokens that wait for their first step.
    stall_seconds: float = 30  # How long a client may take to send its body, or leave our reply unread.
    idle_seconds: int = 75  # Until a request's headers are in. Longer than load balancers keep an idle connection.
    keep_alive_seconds: float = 15  # Between comments on an idle stream.


def installed_version() -> str:
    try:
        return metadata.version("fp8-server")
    except metadata.PackageNotFoundError:
        return "0+source"  # Run from a source tree that is not installed.
