"""What a device can do. No other module asks torch about the GPU's make."""

import functools
from dataclasses import dataclass

import torch

from fp8.numbers.formats import E4M3, E4M3_FNUZ, E5M2


@dataclass(frozen=True, slots=True)
class Hardware:
    arch: str  # "cpu", or a GPU's instruction set, such as "sm_90" or "gfx942".
    processors: int = 1
    shared_memory: int = 64 * 1024  # Bytes that one program may use.

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith(("sm_", "gfx"))

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, or 0 for other makes."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def native_formats(self) -> tuple[torch.dtype, ...]:
        """The formats that it converts and multiplies in hardware."""
        if self.arch == "gfx942":
            return (E4M3_FNUZ,)
        return (E4M3, E5M2) if self.capability >= 89 or self.arch == "gfx950" else ()

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can start before the one it follows has ended."""
        return self.capability >= 90


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    return _detect(device)


def _detect(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Hardware(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, shared_memory)
