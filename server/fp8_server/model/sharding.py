"""Tensor parallelism: each rank takes some heads, and a slice of the MLP or of every expert."""

from dataclasses import replace

from fp8_loaders.plan.linears import OUTPUT_LAYER
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.plan.shards import Cut, cut_plan
from fp8_server.model.config import DecoderConfig
from fp8_server.model.layout import EMBEDDINGS, decoder_layout


def rank_counts(config: DecoderConfig) -> list[int]:
    """The numbers of ranks that a model can be split among."""
    return [
        count
        for count in range(1, config.heads + 1)
        if config.heads % count == 0
        and (config.kv_heads % count == 0 or count % config.kv_heads == 0)
        and all(config.inner_size(layer) % count == 0 for layer in range(config.layers))
    ]


def require_rank_count(config: DecoderConfig, size: int) -> None:
    if size not in (counts := rank_counts(config)):
        widths = " and ".join(map(str, sorted({config.inner_size(layer) for layer in range(config.layers)})))
        raise ValueError(
            f"{config.heads} heads, {config.kv_heads} KV heads and an MLP width of {widths} cannot be split among "
            f"{size} ranks. Set --num-shard to one of {', '.join(map(str, counts))}."
        )


def shard(plan: LoadPlan, config: DecoderConfig, rank: int, size: int) -> tuple[LoadPlan, DecoderConfig]:
    """One rank's plan, and the sizes of its part of the model. The first alone has the embeddings and output layer."""
    require_rank_count(config, size)
    kv_count = max(config.kv_heads // size, 1)
    first_kv = rank * config.kv_heads // size  # With fewer KV heads than ranks, neighbours hold the same one.

    def share(width: int, offset: int = 0) -> range:
        return range(offset + rank * width // size, offset + (rank + 1) * width // size)

    def kv_share(offset: int = 0) -> range:
        return range(offset + first_kv * config.head_size, offset + (first_kv + kv_count) * config.head_size)

    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    cuts = {}
    for name, slots in decoder_layout(config).linears.items():
        kind, width = name.rpartition(".")[2], slots[0].out_features
        if kind == "qkv" and config.fused_on_disk:
            cuts[slots[0].module] = Cut((share(queries), kv_share(queries), kv_share(queries + keys)))
        elif kind == "qkv":
            cuts |= {slot.module: Cut((kv_share() if index else share(queries),)) for index, slot in enumerate(slots)}
        elif kind == "gate_up":
            rows = (share(width // 2), share(width // 2, width // 2)) if config.fused_on_disk else (share(width),)
            cuts |= dict.fromkeys((slot.module for slot in slots), Cut(rows))
        elif kind in ("output", "down"):
            cuts |= dict.fromkeys((slot.module for slot in slots), Cut(columns=share(slots[0].in_features)))
    plan = cut_plan(plan, cuts, range(first_kv, first_kv + kv_count))
    if rank:
        linears = {name: group for name, group in plan.linears.items() if name != OUTPUT_LAYER}
        plan = replace(plan, linears=linears, tensors={n: t for n, t in plan.tensors.items() if n != EMBEDDINGS})
    experts = config.experts and replace(config.experts, inner_size=config.experts.inner_size // size)
    sizes = {"heads": config.heads // size, "kv_heads": kv_count, "intermediate_size": config.intermediate_size // size}
    return plan, replace(config, experts=experts, **sizes)  # type: ignore[arg-type]
