import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

from fp8.matmul.dispatch import forget_choices
from fp8.numbers import hardware

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it must be set before any kernel module is imported.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# A shell's background jobs ignore SIGINT. The servers that tests interrupt would inherit that, but not a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if marker.args and hardware.hardware_of(torch.device("cuda")).arch not in marker.args:
            pytest.skip(f"needs {marker.args[0]}")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`LLM.close` collects garbage, which would otherwise walk every imported module for half a second a test."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device():
    """The GPU if there is one. Otherwise the CPU, where Triton's interpreter runs the kernels."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def pretend(monkeypatch):
    """Call with a `Hardware` to make dispatch and the kernels choose what they would choose there."""

    def switch(pretended):
        monkeypatch.setattr(hardware, "_detect", lambda device: pretended)
        forget_choices()

    forget_choices()
    yield switch
    monkeypatch.undo()
    forget_choices()
