import runpy
import sys
from pathlib import Path

import pytest

from checkpoints import CHECKPOINTS

EXAMPLE = Path(__file__).parents[4] / "examples/reinforce.py"


@pytest.mark.slow
def test_the_examples_sampler_stays_close_to_both_trainers(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", str(CHECKPOINTS / "base-bf16"), "--steps", "2"])

    runpy.run_path(str(EXAMPLE), run_name="__main__")

    gaps = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("Mean gap")]
    assert len(gaps) == 2 and max(gaps) < 0.3  # Logprobs of other tokens or questions would be several apart.
