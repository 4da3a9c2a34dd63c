"""AdamW over a model whose converted layers hold FP8 weights."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8.numbers.formats import FP8_DTYPES
from fp8.numbers.quantize import fp8_quantize
from fp8.training import ops
from fp8.training.linear import TrainingLinear
from fp8.training.state import STATE_VERSION, require_known_version
from fp8.training.transformers_config import set_quantization_config
from fp8.training.update import UpdateTensors, WeightScales, plan_step


class AdamW(torch.optim.Optimizer):
    """Trains every parameter of `model` that requires a gradient, and turns converted layers' weights into FP8.

    Moments are float32. FP8 and 16-bit weights are rounded stochastically, by `seed`, unless `master_weights` keeps
    a float32 copy of them. Only matrices decay. `max_grad_norm` clips the norm of all gradients together.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        seed: int = 0,
    ) -> None:
        _check_settings(lr, betas, eps, weight_decay, max_grad_norm)
        layers = _layers_to_train(model)
        before = {name: weight.data for name, weight in model.named_parameters() if master_weights}
        for layer in layers:
            if layer.weight_scale is None:
                layer.quantize_weight()
        set_quantization_config(model)
        named = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [pair for pair in named if pair[1].ndim >= 2]},
            {"params": [pair for pair in named if pair[1].ndim < 2], "weight_decay": 0.0},
        ]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__([group for group in groups if group["params"]], defaults)
        self._layer_of: dict[Tensor, TrainingLinear] = {layer.weight: layer for layer in layers}
        self._max_grad_norm = max_grad_norm
        self._seed = seed
        self._written: dict[str, int] = {}  # Each weight's version after its last update.
        for name, weight in named:
            state = self.state[weight]
            state["step"] = 0
            for moment in ("first_moment", "second_moment"):
                state[moment] = weight.new_zeros(weight.shape, dtype=torch.float32)
            if master_weights and weight.dtype != torch.float32:
                was_fp8 = before[name].dtype in FP8_DTYPES
                values = self._layer_of[weight].served_weight().dequantize() if was_fp8 else before[name]
                state["master"] = values.to(torch.float32, copy=True).contiguous()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if any(layer.weight is not weight for weight, layer in self._layer_of.items()):
            raise ValueError("A layer's weight was replaced after the optimizer was made. Load without assign=True.")
        work = [(name, weight, weight.grad, group) for name, weight, group in self._named() if weight.grad is not None]
        for name, weight, grad, _ in work:
            moment = self.state[weight]["first_moment"] if weight in self.state else None
            if grad.is_sparse or moment is None or (moment.device, moment.shape) != (grad.device, grad.shape):
                raise ValueError(
                    f"{name} has a sparse gradient, or was moved, resized or added after the optimizer was made. "
                    "Use dense gradients, and make the optimizer last."
                )
        clip = self._clip([grad for _, _, grad, _ in work])
        for name, weight, grad, group in work:
            self._update(name, weight, grad, group, None if clip is None else clip.to(grad.device))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Moments, master copies and settings, by parameter name. Codes, scales and histories are the model's."""
        return {
            "version": STATE_VERSION,
            "seed": self._seed,
            "max_grad_norm": self._max_grad_norm,
            "state": {name: dict(self.state[weight]) for name, weight, _ in self._named()},
            "param_groups": [{key: group[key] for key in group if key != "params"} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch's own would cast the moments to the type of their weight.
        require_known_version(state_dict.get("version"), "optimizer")
        own = {name: self.state[weight] for name, weight, _ in self._named()}
        stored = state_dict["state"]
        for name in sorted(own.keys() | stored.keys()):
            if (found := _shapes(stored.get(name, {}))) != (wanted := _shapes(own.get(name, {}))):
                raise ValueError(
                    f"The state of {name} has {found or 'nothing'}, but this optimizer keeps {wanted or 'nothing'}. "
                    "Make it with the same model and master_weights as the saved one."
                )
        for name, state in own.items():
            for key, value in stored[name].items():
                state[key] = state[key].copy_(value) if isinstance(value, Tensor) else value
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "param_names"})
        self._max_grad_norm = state_dict["max_grad_norm"]
        self._seed = state_dict["seed"]
        self._written = {}

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_layer_of", "_max_grad_norm", "_seed")}
        return super().__getstate__() | own | {"_written": {}}

    def _named(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        for group in self.param_groups:
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                yield name, weight, group

    def _clip(self, grads: list[Tensor]) -> Tensor | None:
        if self._max_grad_norm is None or not grads:
            return None
        norms = torch._foreach_norm(grads, 2, dtype=torch.float32)
        total = torch.stack([norm.to(grads[0].device) for norm in norms]).norm()
        return (self._max_grad_norm / total).clamp(max=1.0)

    def _update(self, name: str, weight: Tensor, grad: Tensor, group: dict[str, Any], clip: Tensor | None) -> None:
        state = self.state[weight]
        layer = self._layer_of.get(weight)
        if "master" in state and self._written.get(name) != weight._version:
            _sync_master(state["master"], weight, layer)
        state["step"] += 1
        # Drawn from no generator, so that a resumed run, and every replica of one, rounds alike.
        key = int.from_bytes(hashlib.sha256(f"{self._seed} {state['step']} {name}".encode()).digest()[:4]) >> 1
        step = plan_step(state["step"], float(group["lr"]), group["betas"], group["eps"], group["weight_decay"], key)
        scales = None
        if layer is not None:
            scale, absmax = layer.get_buffer("weight_scale"), layer.get_buffer("weight_absmax")
            scales = WeightScales(scale, absmax, torch.empty_like(scale), torch.zeros_like(absmax))
        moments = state["first_moment"], state["second_moment"]
        tensors = UpdateTensors(weight, grad.contiguous(), *moments, state.get("master"), clip, scales)
        ops.ops_for(weight.device).update(tensors, step)
        torch.autograd.graph.increment_version(weight)  # So that a backward from before this step is refused.
        self._written[name] = weight._version
        if scales is not None:
            torch._foreach_copy_([scales.scale, scales.absmax], [scales.new_scale, scales.new_absmax])


def _sync_master(master: Tensor, weight: Tensor, layer: TrainingLinear | None) -> None:
    """Keep what others wrote into `weight`, as a load does: it wins wherever `master` no longer rounds to it."""
    if layer is None:
        values = weight.float()
        rounded = master.to(weight.dtype).float()
    else:
        held = layer.served_weight()
        values = held.dequantize()
        rounded = fp8_quantize(master, held.scale, granularity=held.granularity, dtype=weight.dtype).dequantize()
    torch.where(rounded == values, master, values, out=master)


def _shapes(state: dict[str, Any]) -> dict[str, list[int]]:
    return {key: list(value.shape) for key, value in state.items() if isinstance(value, Tensor)}


def _check_settings(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float, max_grad_norm: float | None
) -> None:
    for name, value in (("lr", lr), ("weight_decay", weight_decay)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}. Pass zero or a positive number.")
    for name, value in (("eps", eps), ("max_grad_norm", 1.0 if max_grad_norm is None else max_grad_norm)):
        if not value > 0:
            raise ValueError(f"{name} is {value}. Pass a positive number.")
    if len(betas) != 2 or not (betas[0] >= 0 and betas[0] ** 2 < betas[1] < 1):
        raise ValueError(f"betas is {betas}, which leaves a step without bound. Use 0 <= beta1^2 < beta2 < 1.")


def _layers_to_train(model: nn.Module) -> list[TrainingLinear]:
    """The converted layers that are not frozen, once every parameter has been checked."""
    if not isinstance(model, nn.Module):
        raise ValueError("This AdamW changes how layers hold their weights. Pass the model, not its parameters.")
    layers = [layer for layer in model.modules() if isinstance(layer, TrainingLinear) and layer.weight.requires_grad]
    converted = {layer.weight for layer in layers}
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for name, weight in model.named_parameters():
        if weight in converted and owners[weight] > 1:
            raise ValueError(f"{name} is shared with another module, so it cannot become FP8. Skip it in convert.")
        if weight.requires_grad and weight not in converted:
            ops.require_trainable_dtype(weight, name)
            if not weight.is_contiguous():
                raise ValueError(f"{name} has strides {weight.stride()}. Make it contiguous.")
    return layers
