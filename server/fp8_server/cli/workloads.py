"""The loads that `fp8-server bench` knows by name."""

from typing import NamedTuple


class Workload(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int
    new_tokens: int


PRESETS = {
    "single": Workload(clients=1, requests=4, prompt_tokens=512, new_tokens=256),
    "chat": Workload(clients=32, requests=96, prompt_tokens=1024, new_tokens=256),
    "batch": Workload(clients=256, requests=512, prompt_tokens=1024, new_tokens=256),
    "prefill": Workload(clients=1, requests=5, prompt_tokens=8192, new_tokens=2),
    "long": Workload(clients=32, requests=32, prompt_tokens=8192, new_tokens=256),
}


def choose(names: list[str], **sizes: int | None) -> dict[str, Workload]:
    """The named presets with any given sizes in place of their own. Sizes without a name make one custom load."""
    given = {name: size for name, size in sizes.items() if size is not None}
    if given and not names:
        return {"custom": PRESETS["single"]._replace(**{"requests": 4 * given.get("clients", 1)} | given)}
    for name in names:
        if name not in PRESETS:
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(PRESETS)}.")
    return {name: PRESETS[name]._replace(**given) for name in names or PRESETS}
