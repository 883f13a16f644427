import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import checkpoints
import pytest


class User:
    """Runs `millrace` with caches of its own, and with no hub until a test names one."""

    def __init__(self, program, folder):
        self.program = program
        self.home = folder / "home"
        self.hub_cache = folder / "hf" / "hub"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGINGFACE_"))
        }
        self.env |= {"MILLRACE_HOME": str(self.home), "HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
        self.env["MILLRACE_OUTAGE_S"] = "1"

    def start(self, *arguments, file_limit=None):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        return subprocess.Popen(
            [self.program, *arguments], env=self.env, preexec_fn=limit if file_limit else None, **pipes
        )

    def output(self, *arguments):
        process = self.start(*arguments)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"))

    def imports(self, model, *flags):
        return self.json("import", model, *flags)["path"]

    def error(self, *arguments, status=2, **options):
        process = self.start(*arguments, **options)
        output, errors = process.communicate(timeout=120)
        assert (process.returncode, output) == (status, ""), errors
        return errors

    def cached_files(self):
        return [path for path in self.home.rglob("*") if path.is_file()]


@pytest.fixture
def user(millrace, tmp_path):
    return User(millrace, tmp_path)


@pytest.fixture
def copy_of(tmp_path):
    """Makes a copy of a tiny checkpoint, with keys of its config.json changed, or removed by None."""

    def copy(name, **changes):
        folder = shutil.copytree(checkpoints.checkpoint(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
        return folder

    return copy


@pytest.fixture(scope="session")
def llama_cpp():
    """llama.cpp's token ids for each text, and its logits after the last."""

    def probe(gguf, texts):
        program = checkpoints.ROOT / "build" / "cmake" / "tests" / "import" / "llama_probe"
        output = subprocess.run([program, gguf, *texts], stdout=subprocess.PIPE, text=True, check=True).stdout
        *ids, logits = output.splitlines()
        return [[int(word) for word in line.split()] for line in ids], [
            float(word) for word in logits.split()
        ]

    return probe


@pytest.fixture
def whole(user):
    """A model in one GGUF file."""
    return Path(user.imports(checkpoints.checkpoint("llama"), "--quantize", "f32"))


@pytest.fixture
def pieces(whole, tmp_path):
    """The same model, split by llama.cpp."""
    (tmp_path / "split").mkdir()
    command = [
        checkpoints.ROOT / "build" / "llama" / "bin" / "llama-gguf-split",
        "--split-max-tensors",
        "15",
        whole,
        tmp_path / "split" / "tiny",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return sorted((tmp_path / "split").iterdir())
