"""The named ways to run a linear layer's three products in FP8."""

from dataclasses import dataclass

import torch

from fp8.numbers.formats import E4M3, E5M2


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str
    per_axis: bool  # A scale for each row or column, rather than for the tensor.
    gradient_dtype: torch.dtype
    delayed: bool = False


RECIPES = (
    Recipe("rowwise", per_axis=True, gradient_dtype=E4M3),
    Recipe("tensorwise", per_axis=False, gradient_dtype=E5M2),
    Recipe("delayed", per_axis=False, gradient_dtype=E5M2, delayed=True),
)


def recipe_named(name: str) -> Recipe:
    for recipe in RECIPES:
        if recipe.name == name:
            return recipe
    raise ValueError(f"{name!r} is not a recipe. Use one of {', '.join(recipe.name for recipe in RECIPES)}.")
