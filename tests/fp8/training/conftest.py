import math

import pytest
import torch

from fp8.training import ops


@pytest.fixture
def sqnr():
    """In dB. NaN passes no comparison, and so fails every test."""

    def measure(found, wanted):
        found, wanted = found.detach().double().cpu(), wanted.detach().double().cpu()
        assert found.shape == wanted.shape
        return math.inf if torch.equal(found, wanted) else float(20 * (wanted.norm() / (found - wanted).norm()).log10())

    return measure


@pytest.fixture
def use_kernels(monkeypatch, device):
    """After a call, `device` runs the kernels, in Triton's interpreter if it is the CPU."""

    def switch():
        from fp8.training import kernels

        if device.type == "cpu":
            monkeypatch.setattr(ops, "ops_for", lambda device: kernels)

    return switch
