"""A GPU that torch cannot use is never passed over quietly."""

import pytest
import torch

from checkpoints import CHECKPOINTS
from fp8_loaders import placement
from fp8_loaders.placement import resolve_device
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    for make in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{make}_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(placement, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_auto_falls_back_with_the_cause_and_the_cure_in_the_log_and_the_summary(old_driver, caplog):
    summary = start_engine(EngineOptions(str(CHECKPOINTS / "ct-static"), max_batch_size=1)).info.summary

    (warning,) = summary["warnings"]
    assert "too old (found version 11040)" in warning and "supports CUDA 13.0" in warning
    assert ("WARNING", warning) in [(record.levelname, record.message) for record in caplog.records]
    assert summary["device"] == "cpu" and len(summary["fingerprint"]) == 64


def test_cuda_stops_with_the_cause(old_driver, monkeypatch):
    with pytest.raises(ValueError, match="too old"):
        resolve_device("cuda")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(ValueError, match="built for CPUs only"):
        resolve_device("cuda:0")


def test_nothing_is_said_of_a_gpu_that_is_unwanted_hidden_or_absent(old_driver, monkeypatch, tmp_path, caplog):
    resolve_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    resolve_device("auto")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "nvidia0").unlink()
    resolve_device("auto")

    assert not caplog.records
