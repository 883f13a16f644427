import pytest

from tests.api.scripted import Scripted


@pytest.fixture(scope="session")
def shared_server():
    with Scripted() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Answers "Hello there." until it is given another script."""
    shared_server.script()
    return shared_server
