import logging
import sys
from dataclasses import replace

import pytest
import torch

from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.backends.reference import ReferenceBackend
from fp8.matmul.dispatch import BACKENDS, choose_backend
from fp8.numbers.product import Product
from numerics import E4M3, GPUS, ON_GPU

SPEC = ProductSpec(4096, 4096, E4M3, "row", "row", E4M3, torch.float16)
CPU = torch.device("cpu")


@pytest.fixture
def hopper(pretend, monkeypatch):
    """An sm_90 whose Triton backend works, though it really runs on the CPU."""
    pretend(GPUS["sm_90"])
    monkeypatch.setitem(BACKENDS, "triton", ReferenceBackend)
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.experimental.gen_ai", None)


def test_a_cpu_gets_the_reference_and_is_told_that_codes_are_widened(pretend, caplog):
    with caplog.at_level(logging.DEBUG, "fp8"):
        choice = choose_backend(SPEC, CPU)

    assert choice.few_rows == choice.many_rows == "reference"
    assert "widened once" in caplog.text


@ON_GPU
def test_a_gpu_with_fp8_units_splits_the_work_between_triton_and_its_vendors_library(device):
    choice = choose_backend(SPEC, device)

    assert (choice.few_rows, choice.many_rows) == ("triton", "scaled-mm")


def test_a_wrong_and_a_missing_library_are_found_by_trial_and_named(hopper, monkeypatch):
    monkeypatch.setattr(BACKENDS["scaled-mm"], "multiply", lambda self, x: Product(torch.zeros(1, 16, 256)))

    choice = choose_backend(SPEC, CPU)

    assert choice.many_rows == "triton"
    assert "not scaled-mm: its trial product was off by 100.0%" in choice.describe()
    assert "not fbgemm: its trial product raised ModuleNotFoundError" in choice.describe()


def test_a_forced_backend_that_fails_its_trial_is_an_error(hopper):
    with pytest.raises(ValueError, match=r"fbgemm backend cannot run.*ModuleNotFoundError.*Use the auto backend"):
        choose_backend(SPEC, CPU, "fbgemm")


def test_odd_sizes_go_to_triton_and_are_not_padded(hopper):
    assert choose_backend(SPEC, CPU).many_rows == "scaled-mm"
    assert choose_backend(replace(SPEC, out_features=1710), CPU).many_rows == "triton"
