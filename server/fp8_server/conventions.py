"""The defaults in which TGI and vLLM differ. A flag, or a request's own field, wins over each of them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Conventions:
    name: str

    # On /v1/completions and /v1/chat/completions. Every other route follows its own specification.
    openai_errors: bool  # `{error: {message, type, param, code}}` and 400, not `{error, error_type}` and 422.
    raw_logprobs: bool  # The model's own, not those after penalties, temperature and truncation.
    checkpoint_sampling: bool  # Unset sampling fields come from generation_config.json.
    splits_reasoning: bool
    parallel_tool_calls: bool

    # The defaults of the flags with these names. Read the values in force from `Settings`.
    max_concurrent_requests: int
    max_top_n_tokens: int
    max_client_batch_size: int
    payload_limit: int
    max_queued_tokens: int


TGI = Conventions(
    "tgi",
    openai_errors=False,
    raw_logprobs=False,
    checkpoint_sampling=False,
    splits_reasoning=False,
    parallel_tool_calls=False,
    max_concurrent_requests=128,
    max_top_n_tokens=5,
    max_client_batch_size=4,
    payload_limit=2_000_000,
    max_queued_tokens=4_000_000,
)
OPENAI = Conventions(
    "openai",
    openai_errors=True,
    raw_logprobs=True,
    checkpoint_sampling=True,
    splits_reasoning=True,
    parallel_tool_calls=True,
    max_concurrent_requests=4096,
    max_top_n_tokens=20,
    max_client_batch_size=1024,
    payload_limit=8_000_000,
    max_queued_tokens=16_000_000,
)
CONVENTIONS = {each.name: each for each in (TGI, OPENAI)}
