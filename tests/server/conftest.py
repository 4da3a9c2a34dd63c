from contextlib import ExitStack

import pytest

import scripted
from formats import SCRIPTED
from servers import Server


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return scripted.write_folder(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_server(scripted_folder):
    """Shared, with default flags. A test that uses it leaves it idle."""
    with Server("--model-id", scripted_folder, command=scripted.SERVE) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server():
    """Likewise, under the `openai` conventions and with a template that has tools and reasoning."""
    with Server(SCRIPTED, "--served-model-name", "tiny", command=scripted.SERVE) as server:
        yield server


@pytest.fixture
def launch_scripted(scripted_folder):
    """Launches a server of the test's own, and does not wait for it."""
    with ExitStack() as stack:

        def launch(*flags, command=scripted.SERVE, model=scripted_folder, **options):
            server = Server(*(["--model-id", model] if model else []), *flags, command=command, **options)
            stack.callback(server.stop)
            return server

        yield launch
