"""Short ways from a folder to a plan, to weights, or to the reasons for a refusal."""

import pytest
import torch

from fp8 import Fp8Linear, ScaledTensor
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.load import load_weights
from fp8_server.model.planning import plan_model


def plan_of(model, quantize=None, **options):
    return plan_model(open_checkpoint(model, **options), quantize).plan


def weights_of(model, device="cpu", dtype=torch.float32, **options):
    return load_weights(plan_of(model, **options), torch.device(device), dtype)


def refusal(model, **options):
    """The one problem for which `model` is refused."""
    with pytest.raises(CheckpointError) as caught:
        plan_of(model, **options)
    (problem,) = caught.value.problems
    return problem


def multiply(group, x):
    """The outputs of a loaded group's products, side by side."""
    outputs = []
    for linear in group:
        if isinstance(linear.weight, ScaledTensor):
            names = ("activations", "input_scale", "scale_upper_bound", "power_of_two", "activation_dtype")
            outputs.append(Fp8Linear(linear.weight, linear.bias, **{name: getattr(linear, name) for name in names})(x))
        else:
            outputs.append(torch.nn.functional.linear(x, linear.weight, linear.bias))
    return torch.cat(outputs, -1)


def raw(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)
