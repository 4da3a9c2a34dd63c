"""The small checkpoints in tests/checkpoints, and the limits that their logits are held to."""

from pathlib import Path

import torch
from safetensors.torch import load_file

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
NAMES = sorted(config.parent.name for config in CHECKPOINTS.glob("*/config.json"))
EXPERT_NAMES = sorted(f"experts/{folder.name}" for folder in (CHECKPOINTS / "experts").iterdir())
FAMILY_NAMES = sorted(f"families/{folder.name}" for folder in (CHECKPOINTS / "families").iterdir())

# Relative L2 errors that separate right loads from wrong ones; tests/checkpoints/README.md derives them.
WEIGHT_ONLY_LIMIT = {torch.float32: 0.001, torch.bfloat16: 0.006}
FULL_LIMIT = {torch.float32: 0.008, torch.bfloat16: 0.02}
# The checkpoints in families/ have random weights, under which noise is larger. By dtype, and by weight_only.
FAMILY_LIMITS = {torch.float32: {True: 0.001, False: 0.012}, torch.bfloat16: {True: 0.006, False: 0.02}}


def expected(name):
    return load_file(CHECKPOINTS / name / "expected.safetensors")


def relative_error(actual, wanted):
    actual, wanted = actual.detach().cpu().double(), wanted.detach().cpu().double()
    assert actual.shape == wanted.shape
    return ((actual - wanted).norm() / wanted.norm()).item()
