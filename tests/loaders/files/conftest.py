import pytest

from checkpoints import CHECKPOINTS
from mock_hub import REPO, only_hub


@pytest.fixture
def hub(tmp_path):
    """Serves ct-static as `REPO`."""
    with only_hub(tmp_path) as hub:
        hub.commit = hub.add(REPO, CHECKPOINTS / "ct-static")
        yield hub
