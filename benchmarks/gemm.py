"""Microseconds for the four products of one Llama-3.1-8B layer on each backend, beside bfloat16 and the limit.

The weights are four times an H100's L2 cache, so they come from memory. Inputs are already quantized, and the sums
are left as the next kernel takes them. `FEW_ROWS` in fp8/matmul/backends/base.py is where Triton stops leading.
"""

from functools import partial

import torch
from gpu_timing import limits_parser, microseconds, print_header, print_row, require_gpu
from torch import Tensor
from torch.nn.functional import linear

from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul.linear import BoundLinear
from fp8.numbers.rows import quantize

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SCHEMES = {"row": ("row", "row"), "block": ((128, 128), (1, 128))}
BACKENDS = ("triton", "scaled-mm", "fbgemm")
REPEATS = 4


def bind(weights: list[Tensor], scheme: str, backend: str) -> list[BoundLinear]:
    granularity, activations = SCHEMES[scheme]
    quantized = [fp8_quantize(weight, granularity=granularity) for weight in weights]
    try:
        return [BoundLinear(Fp8Linear(w, activations=activations, backend=backend), torch.bfloat16) for w in quantized]
    except ValueError as refusal:
        print(refusal)
        return []


def time_products(products: list[partial]) -> float | str:
    return microseconds(lambda: [product() for product in products * REPEATS], 4) / REPEATS if products else "-"


def main() -> None:
    parser = limits_parser(__doc__)
    parser.add_argument("--scheme", choices=SCHEMES, default="row")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 32, 64, 256, 1024, 8192])
    args = parser.parse_args()
    device = require_gpu()
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=device) * 0.02 for shape in SHAPES]
    contenders = [bind(weights, args.scheme, backend) for backend in BACKENDS]
    size = sum(weight.numel() for weight in weights)

    print_header(["Rows", *BACKENDS, "bfloat16", "FP8 limit"])
    for rows in args.rows:
        inputs = [torch.randn(rows, cols, dtype=torch.bfloat16, device=device) for _, cols in SHAPES]
        columns = [
            [partial(fp8.multiply, quantize(x, fp8.rounding)) for fp8, x in zip(layers, inputs, strict=False)]
            for layers in contenders
        ]
        columns.append([partial(linear, x, weight) for x, weight in zip(inputs, weights, strict=True)])
        limit = max(size / args.bandwidth, size * rows / args.tflops) / 1e6
        print_row([rows, *map(time_products, columns), limit])


if __name__ == "__main__":
    main()
