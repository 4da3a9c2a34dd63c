"""Layers of experts, as DeepSeek-V3 spells them in config.json and many later families do."""

from fp8.ops.routing import RoutingRule
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.experts import Experts, SharedExpert
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.families.reading.common import MOST_EXPERTS, layer_count, read_mlp, require_silu
from fp8_server.model.families.reading.config import ModelConfig


def read_routing(config: ModelConfig, count_key: str = "n_routed_experts", *, sigmoid: bool = True) -> RoutingRule:
    scoring = "sigmoid" if sigmoid else "softmax"
    config.require(config.text("scoring_func", scoring) == scoring, "scoring_func", f"This family uses {scoring}.")
    config.require(config.text("topk_method", "noaux_tc") == "noaux_tc", "topk_method", "Only noaux_tc is served.")
    count = config.count(count_key, most=MOST_EXPERTS)
    groups = config.count("n_group", 1, most=count)
    kept = config.count("topk_group", groups, most=groups)
    if count % groups or (kept < groups and count // groups < 2):
        raise config.refuse("n_group", f"It must divide the {count} experts into groups of two or more.")
    return RoutingRule(
        experts=count,
        choices=config.count("num_experts_per_tok", most=kept * count // groups),
        renormalize=config.flag("norm_topk_prob", True),
        sigmoid=sigmoid,
        groups=groups,
        kept_groups=kept,
        scale=config.number("routed_scaling_factor", 1.0),
    )


def read_experts(config: ModelConfig, *, sigmoid: bool = True) -> Experts:
    """A sigmoid router has a correction bias. The shared experts are stored as one MLP."""
    require_silu(config)
    inner_size = config.count("moe_intermediate_size")
    shared_size = inner_size * config.count("n_shared_experts", 0, least=0)
    shared = SharedExpert(Mlp(shared_size, module="mlp.shared_experts", group_prefix="shared_"))
    return Experts(
        read_routing(config, sigmoid=sigmoid),
        inner_size,
        shared=shared if shared_size else None,
        correction="mlp.gate.e_score_correction_bias" if sigmoid else None,
    )


def after_dense_layers(config: ModelConfig, experts: Experts) -> list[Block]:
    """For each layer. Unless `mlp_layer_types` says otherwise, the first `first_k_dense_replace` have a dense MLP."""
    config.require(config.count("moe_layer_freq", 1) == 1, "moe_layer_freq", "Only 1 is served.")
    count = layer_count(config)
    first = config.count("first_k_dense_replace", 0, least=0)
    kinds = config.texts("mlp_layer_types") or ["dense" if n < first else "sparse" for n in range(count)]
    if len(kinds) != count or not set(kinds) <= {"dense", "sparse"}:
        raise config.refuse("mlp_layer_types", f"It must be dense or sparse, {count} times.")
    config.read.add("intermediate_size")  # Stated even where no layer is dense.
    return [read_mlp(config) if kind == "dense" else experts for kind in kinds]
