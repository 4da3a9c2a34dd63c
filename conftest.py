def pytest_addoption(parser):
    # pytest only takes options from the top-most conftest.py.
    parser.addoption("--hub", action="store_true", help="also run the tests that download large public checkpoints")
