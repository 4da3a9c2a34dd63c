import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from numerics import GPUS, slow_except

ROOT = Path(__file__).parents[2]
HOPPER_ONLY = {
    "_flash_kernel",
    "_stream_kernel",
    "_align_kernel",
    "_experts_kernel",
    "_list_tiles_kernel",
    "_attend_codes_kernel",
}


@pytest.mark.parametrize("arch", slow_except(GPUS, "sm_90"))
def test_every_kernel_compiles_and_fits_in_shared_memory(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/support/compile_kernels.py", arch]

    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    folders = ("fp8/numbers", "fp8/matmul", "fp8/ops", "server")
    sources = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    kernels = set(re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE))
    assert {kernel["name"] for kernel in compiled} == kernels - (set() if arch == "sm_90" else HOPPER_ONLY)
    assert [kernel for kernel in compiled if kernel["shared"] > GPUS[arch].shared_memory] == []
