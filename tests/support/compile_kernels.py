"""Compiles, with no GPU, the kernel variants that one GPU would use. Prints each as a line of JSON.

It is a script because Triton's interpreter, which the other tests use, cannot be switched off within a process.
"""

import json
import sys
from functools import partial

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul import dispatch
from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.backends.invariant import InvariantTriton
from fp8.matmul.experts import ExpertProduct
from fp8.matmul.linear import BoundLinear
from fp8.numbers import hardware
from fp8.numbers.kernels import rows as row_kernel
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.ops.activations import GEGLU, SQUARED_RELU, SWIGLU, Function, Gates
from fp8.ops.activations import kernel as activation_kernel
from fp8.ops.attention import kernel as attention_kernel
from fp8.ops.attention import shift_kernel
from fp8.ops.attention.shift import Shift
from fp8.ops.experts import fuse_experts
from fp8.ops.latent import kernel as latent_kernel
from fp8.ops.lookup import kernel as lookup_kernel
from fp8.ops.lora import gated_kernel
from fp8.ops.lora import kernel as lora_kernel
from fp8.ops.lora.operands import LoraStack, lora_tiles
from fp8.ops.norms import Norm, NormedUpdate
from fp8.ops.norms import kernel as norm_kernel
from fp8.ops.recurrent import kernel as recurrent_kernel
from fp8.ops.recurrent.state import Slots, shift_recurrent
from fp8.ops.rope import HeadNorms, Pairing, QkvLayout
from fp8.ops.rope import kernel as rope_kernel
from fp8.ops.routing import RoutingRule, Shared
from fp8.ops.routing import kernel as routing_kernel
from fp8.ops.screening import Screen
from fp8_server.engine.messages import Sampling
from fp8_server.engine.run.sampling import kernels as sampling
from fp8_server.engine.run.sampling.rules import Row, Rules
from fp8_server.model.blocks.projection import KernelDense
from latents import DEEPSEEK, GLM, Layer
from numerics import E4M3, E5M2, FNUZ, GPUS, randn
from paged import batch_of, poisoned_cache, random_rotary, scattered_spans
from recurrent import MambaNet, Net

CPU, BF16 = torch.device("cpu"), torch.bfloat16


class Driver:
    def __init__(self, arch):
        self.target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(arch):
    triton.runtime.driver.set_active(Driver(arch))
    hardware._detect = lambda device: GPUS[arch]
    dispatch._trial_failure = lambda *_: None
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}), flush=True)

    triton.JITFunction.run = compile_only


def products_and_rows():
    block = {"activations": (1, 128), "power_of_two": True}
    row_kernel.finish(Product(randn(2, 1, 8)), BF16)
    for granularity, dtype, options, row_counts in (
        ("row", E4M3, {"scale_upper_bound": 1200}, (1, 200)),
        ("tensor", E4M3, {"input_scale": 0.5}, (1,)),
        ((128, 128), E4M3, block, (1, 200)),
        ((1, 32), E4M3, block | {"activations": (1, 32)}, (1,)),
        ("row", E4M3, {"activations": None}, (64, 200)),
        ("row", FNUZ, {}, (64,)),
        ("row", E5M2, {}, (1,)),
    ):
        weight = fp8_quantize(randn(512, 1024), granularity=granularity, dtype=dtype)
        layer = BoundLinear(Fp8Linear(weight, randn(512), backend="triton", **options), BF16)
        for rows in row_counts:
            product = layer.multiply(row_kernel.quantize(randn(rows, 1024).to(BF16), layer.rounding))
        if dtype == E4M3:
            activation_kernel.activate(product, SWIGLU, BF16, layer.rounding)
            norm_kernel.add_norm(randn(rows, 512).to(BF16), product, Norm(randn(512).to(BF16), 1e-5), layer.rounding)
    if E4M3 in hardware.hardware_of(CPU).native_formats:
        spec = ProductSpec(512, 1024, E4M3, "row", "row", E4M3, BF16, batch_invariant=True)
        weight, x = (fp8_quantize(randn(rows, 1024), granularity="row") for rows in (512, 32))
        InvariantTriton(spec, weight, None).multiply(x)


def experts():
    stack, x = randn(4 * 256, 512), randn(200, 512).to(BF16)
    layer = Fp8Linear(fp8_quantize(stack, granularity=(128, 128)), activations=(1, 128), backend="triton")
    routing = routing_kernel.route(
        Product(randn(1, 200, 4)), RoutingRule(3, 2, True, Shared.GATED), torch.zeros(4).int()
    )
    grouped = RoutingRule(256, 8, True, Shared.WHOLE, True, 8, 4, 2.5)
    routing_kernel.route(Product(randn(2, 1, 256)), grouped, torch.zeros(257).int(), randn(256))
    for rows in (1, 64, 200):
        KernelDense(randn(257, 2048).to(BF16), None).multiply(randn(rows, 2048).to(BF16))
        logits = KernelDense(randn(128, 2688), None, BF16).multiply(randn(rows, 2688).to(BF16))
    KernelDense(randn(96, 2688).to(BF16), None).multiply_beside(randn(1, 2688).to(BF16), logits)
    row_kernel.add(logits, logits, BF16)
    row_kernel.quantize_by_choice(x, Rounding("row", E4M3, 448.0, torch.ones(4, 1)), routing.experts.flatten())
    for product in (ExpertProduct.fp8(layer, 4, None, BF16), ExpertProduct.dense(stack.to(BF16), 4, "triton")):
        product.multiply(row_kernel.quantize(x, product.rounding), routing, weighted=True)


def attention():
    rounding = BoundLinear(Fp8Linear(fp8_quantize(randn(16, 16)), backend="triton"), BF16).rounding
    wide = (("16-bit", 256, None), ("16-bit", 512, None))
    for kind, size, window in (("per-token", 128, None), ("stored", 80, 100), *wide):
        for shapes in ([(5, 1)], [(5, 1), (0, 40)]):
            spans, pages = scattered_spans(shapes)
            cache, batch = poisoned_cache(kind, pages, 2, size, BF16, CPU), batch_of(spans, 2, CPU, window=window)
            qkv = Product(randn(1, len(batch.slots), 12 * size).to(BF16))
            norms = HeadNorms(*(Norm(randn(size).to(BF16), 1e-6),) * 2) if window else None
            queries = rope_kernel.rope_append(qkv, random_rotary(64, size, CPU, bool(window)), norms, cache, batch)
            attention_kernel.attend(queries, cache, batch, rounding)


def hybrids():
    rounding = Rounding((1, 128), E4M3, 448.0)
    spans, pages = scattered_spans([(5, 1)])
    cache, qkv = poisoned_cache("per-token", pages, 2, 256, BF16, CPU), Product(randn(1, 1, 36 * 256).to(BF16))
    norms, layout = HeadNorms(*(Norm(randn(256), 1e-6),) * 2), QkvLayout(gated_queries=True)
    queries = rope_kernel.rope_append(qkv, random_rotary(64, 64, CPU), norms, cache, batch_of(spans, 2, CPU), layout)
    activation_kernel.gate_heads(queries.flatten(1), qkv, Gates(Function.SIGMOID, 256, 256, 512), rounding)
    norm_kernel.add_norm_twice(randn(1, 256).to(BF16), None, norms[0], rounding)
    step = [(0, 0, 1, Slots(0, 0)), (1, 0, 3, Slots(1, 1))]
    for net in (Net(CPU, 16, 32, 128, 128, longest=3), MambaNet(CPU, 8, 64, 128, 64, longest=3)):
        inputs = [Product(product.parts[:1].to(BF16)) for product in net.inputs(step)]
        recurrent_kernel.recur(*inputs, net.weights, net.norm, net.poisoned_cache(BF16), net.batch(step)[0], rounding)


def options_of_other_families():
    product, norm = Product(randn(2, 1, 1024)), Norm(randn(1024), 1e-6)
    for activation in (GEGLU, SQUARED_RELU):
        activation_kernel.activate(product, activation, BF16, None)
    activation_kernel.gate_heads(randn(1, 512).to(BF16), product, Gates(Function.SOFTPLUS, 64, 100, 1, True), None)
    activation_kernel.soft_cap(product, 1.0, 30.0)
    norm_kernel.add_norm(randn(1, 1024).to(BF16), NormedUpdate(product, norm, randn(1)), None, None)
    norm_kernel.sum_of_norms(product, product, (norm, norm))
    spans, pages = scattered_spans([(5, 1)])
    cache, batch = poisoned_cache("per-token", pages, 2, 64, BF16, CPU), batch_of(spans, 2, CPU)
    neighbours = random_rotary(64, 32, CPU)._replace(pairing=Pairing.NEIGHBOURS)
    for rotary, norms, layout in (
        (None, HeadNorms(norm, norm, across_heads=True), QkvLayout()),
        (neighbours, HeadNorms(norm, norm, True, True, randn(1, 2)), QkvLayout(values=False)),
        (neighbours, HeadNorms(norm, None, values=True), QkvLayout(keys=False, values=False)),
    ):
        rope_kernel.rope_append(product, rotary, norms, cache, batch, layout)


def latent_attention():
    for sizes, kind in ((DEEPSEEK, "per-token"), (GLM, "16-bit")):
        layer = Layer(sizes, kind, [(5, 1), (0, 40)], CPU, scales=(128, 128), dtype=BF16)
        place = (layer.cache, layer.batch)
        latent_kernel.append(layer.down, layer.norms, layer.heads.rotary, *place, Rounding((1, 128), E4M3, 448.0))
        selection = latent_kernel.select(layer.down, layer.queries, layer.weights, layer.index, *place)
        for seen in (None, selection):
            latent_kernel.attend(layer.queries, layer.heads, *place, seen, None)


def drafts():
    batch, ahead = batch_of(scattered_spans([(5, 1)])[0], 2, CPU), torch.zeros(1, dtype=torch.int32)
    shift_kernel.shift_attention(batch, ahead, ahead)
    lookup_kernel.look_up(ahead, batch, ahead, 3)
    net, step = Net(CPU, 16, 32, 128, 128, longest=1), [(0, 0, 1, Slots(0, 0))]
    inputs = [Product(product.parts[:1].to(BF16)) for product in net.inputs(step)]
    cache = net.poisoned_cache(BF16)._replace(journal=torch.empty(1, 7, 1))
    shifted = shift_recurrent(net.batch(step)[0], Shift(ahead, ahead))
    recurrent_kernel.recur(*inputs, net.weights, net.norm, cache, shifted, Rounding((1, 128), E4M3, 448.0))


def adapters():
    stack = LoraStack.allocate(2, 32, 1024, (256, 256), BF16, CPU)
    for rows in (1, 300):
        x, tiles = randn(rows, 1024).to(BF16), torch.from_numpy(lora_tiles(np.zeros(rows, int), 2))
        multiply = partial(Product, randn(1, rows, 512).to(BF16))
        lora_kernel.add_updates(multiply, x, stack, tiles)
        gated_kernel.activate_updated(multiply, x, stack, tiles, SWIGLU, Rounding("row", E4M3, 448.0))


def hopper():
    spans, pages = scattered_spans([(0, 40)])
    for size in (64, 128):
        cache = poisoned_cache("fp8 operands", pages, 2, size, BF16, CPU)
        attention_kernel.attend(randn(40, 4, size).to(BF16), cache, batch_of(spans, 2, CPU), None)
    spans, pages = scattered_spans([(5, 1)] * 16)
    for kind, size, window in (("per-token", 128, None), ("stored", 64, 100), ("16-bit", 128, None)):
        cache, batch = poisoned_cache(kind, pages, 4, size, BF16, CPU), batch_of(spans, 4, CPU, 0, window, streams=9)
        attention_kernel.attend(randn(16, 64, size).to(BF16), cache, batch, None)
    rounding, weights = Rounding((1, 128), E4M3, 448.0), (randn(512, 256), randn(512, 128))
    stacks = [fp8_quantize(weight, granularity=(128, 128)) for weight in weights]
    routing = routing_kernel.route(Product(randn(1, 9, 2)), RoutingRule(2, 1, True), torch.zeros(2).int())
    fuse_experts(stacks, (rounding, rounding), SWIGLU, BF16)(row_kernel.quantize(randn(9, 256), rounding), routing)


def sampler():
    scores, tokens = randn(2, 128256), torch.zeros(2, dtype=torch.int32)
    rules = Rules.of([Row(Sampling())] * 2, None, 128256, CPU)
    sampling.draw_greedily(scores, tokens)
    sampling.truncate(scores, rules)
    sampling.draw(scores, rules, tokens)
    sampling.logprobs(scores, rules, tokens, 5)
    Screen.of(randn(256, 4096).to(BF16)).contenders(randn(2, 4096).to(BF16))


if __name__ == "__main__":
    compile_instead_of_launching(sys.argv[1])
    products_and_rows()
    experts()
    attention()
    hybrids()
    options_of_other_families()
    latent_attention()
    drafts()
    adapters()
    sampler()
    if sys.argv[1] == "sm_90":
        hopper()
