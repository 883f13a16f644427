import pytest

from tests.serving import network as namespaces
from tests.serving.cluster import Cluster, import_model


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as made:
        yield made
        for process in made.processes:  # Shown only if the test fails.
            print(f"--- {process.popen.args}\n{process.log[-4000:]}")


@pytest.fixture
def network():
    if not namespaces.available():
        pytest.skip("network namespaces need root and iproute2")
    with namespaces.Network() as made:
        yield made


@pytest.fixture(scope="session")
def exact_model():
    """Six layers, in F32."""
    return import_model("distilbert/distilgpt2", "f32")


@pytest.fixture(scope="session")
def quick_model():
    """The same in Q8_0."""
    return import_model("distilbert/distilgpt2", "q8_0")
