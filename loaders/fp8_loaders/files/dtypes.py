"""The dtypes that can be loaded, under the names that safetensors gives them."""

from types import MappingProxyType

import torch

from fp8.numbers.formats import E4M3, E4M3_FNUZ, E5M2

FP8_CODES = MappingProxyType({"F8_E4M3": E4M3, "F8_E4M3FNUZ": E4M3_FNUZ, "F8_E5M2": E5M2})
FLOATS = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64})
