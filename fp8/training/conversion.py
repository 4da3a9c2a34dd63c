"""Into FP8 training, and out of it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.training.emulation.products import ALIGNMENT
from fp8.training.linear import TrainingLinear
from fp8.training.ops import require_trainable_dtype
from fp8.training.recipes import recipe_named

Model = TypeVar("Model", bound=nn.Module)
# The output layer is not FP8 in serving either. PEFT's adapters are too thin to gain, and one half starts at zero.
NEVER_CONVERTED = ("lm_head", "lm_head.*", "lora_*")


def convert(model: Model, recipe: str = "rowwise", *, skip: Sequence[str] = ()) -> Model:
    """Swap the `nn.Linear` layers of `model`, in place, for ones that multiply in FP8. They keep their parameters.

    `recipe` is rowwise, tensorwise or delayed. `lm_head` and LoRA adapters stay as they are, and so do the layers
    that match `skip`: whole names or their last parts, in which * stands for anything.
    """
    chosen = recipe_named(recipe)
    # Subclasses may compute something else, and some owners read their weight without calling them.
    modules = model.named_modules(remove_duplicate=False)
    linears = {name: module for name, module in modules if name and type(module) is nn.Linear}
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in linears):
            raise ValueError(f"skip has {pattern!r}, which matches no linear layer. Use names from named_modules().")
    patterns += NEVER_CONVERTED
    wanted = {name: linears[name] for name in linears if not any(_matches(name, pattern) for pattern in patterns)}
    if not wanted:
        raise ValueError(
            "The model has no nn.Linear left to convert. Convert a model once, and wrap a lone layer in nn.Sequential."
        )
    for name, linear in wanted.items():
        _require_convertible(name, linear)
    layers = {linear: TrainingLinear(linear, chosen) for linear in wanted.values()}
    for name, linear in wanted.items():
        model.set_submodule(name, layers[linear])
    return model


def served_weights(model: nn.Module) -> dict[str, ScaledTensor]:
    """By module name, the codes and scales that each converted layer multiplies by in evaluation mode."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module.served_weight() for name, module in modules if isinstance(module, TrainingLinear)}


def _require_convertible(name: str, linear: nn.Linear) -> None:
    require_trainable_dtype(linear.weight, f"{name}.weight")
    if linear.in_features % ALIGNMENT or linear.out_features % ALIGNMENT:
        raise ValueError(
            f"{name} is {linear.out_features} x {linear.in_features}, but FP8 products need multiples of "
            f"{ALIGNMENT}. Pass skip=[{name!r}]."
        )
    hooks = (linear._forward_pre_hooks, linear._forward_hooks, linear._backward_pre_hooks, linear._backward_hooks)
    if any(hooks) or "forward" in vars(linear):
        raise ValueError(
            f"{name} has hooks, as pruning and device maps add, and a new layer would lose them. "
            f"Remove them, or pass skip=[{name!r}]."
        )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
