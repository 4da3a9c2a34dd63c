from contextlib import ExitStack

import pytest

from servers import Server


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--hub"):
        for item in items:
            if item.get_closest_marker("hub"):
                item.add_marker(pytest.mark.skip(reason="downloads large public checkpoints; pass --hub"))


@pytest.fixture
def start_server():
    """`start_server(*flags, env={...})` returns a ready `servers.Server`, which is stopped after the test."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Server(*flags, **options))
