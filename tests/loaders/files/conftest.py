import socket

import pytest
from huggingface_hub import constants

from checkpoints import CHECKPOINTS
from mock_hub import REPO, TOKEN_VARIABLES, MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves ct-static as `REPO`, to a client with an empty cache and no token."""
    for variable in TOKEN_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        _allow_only(hub.url, monkeypatch)
        hub.commit = hub.add(REPO, CHECKPOINTS / "ct-static")
        yield hub


def _allow_only(url, monkeypatch):
    """The client's default is the real hub, which a mistake in a test must not reach."""
    resolve = socket.getaddrinfo

    def guarded(host, port, *args, **kwargs):
        if f"http://{host}:{port}" != url:
            pytest.fail(f"The client tried to reach {host}:{port}.")
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
