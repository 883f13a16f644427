import pytest

from tests.api import template_replies
from tests.api.scripted import Scripted
from tests.scripted_model import write_model


@pytest.fixture(scope="session")
def shared_server():
    with Scripted() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Answers "Hello there." until it is given another script."""
    shared_server.script()
    return shared_server


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A model with Qwen3's template and markers, whose other tokens are bytes."""
    path = tmp_path_factory.mktemp("qwen") / "model.gguf"
    source = (template_replies.FOLDER / "Qwen-Qwen3-0.6B.jinja").read_text()
    control = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    ids = write_model(
        path, source, control, markers, keys={"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    )
    with Scripted(path, aliases=["gpt-5"], cors_origins=["https://app.example"]) as server:
        server.ids = ids
        yield server
