"""GGUF files that llama.cpp's own tools wrote."""

import subprocess
from pathlib import Path

import checkpoints
import numpy as np
import pytest

TOOLS = checkpoints.ROOT / "build" / "llama" / "bin"


def test_a_split_model_opens_by_any_file_or_by_its_folder(user, whole, pieces):
    assert len(pieces) == 3
    expected = Path(user.imports(whole, "--quantize", "q8_0")).read_bytes()
    for name in (pieces[0], pieces[2], pieces[0].parent):
        assert Path(user.imports(name, "--quantize", "q8_0")).read_bytes() == expected


def test_a_missing_or_renamed_split_file(user, pieces):
    renamed = pieces[0].rename(pieces[0].with_name("renamed.gguf"))
    assert "is one of 3 files of a split model" in user.error("import", renamed)
    assert f"cannot read {pieces[0]}" in user.error("import", pieces[1])


@pytest.mark.parametrize("kind", ["Q5_1", "IQ4_NL", "BF16"])
def test_other_quantizations_are_read(kind, user, whole, tmp_path, llama_cpp):
    theirs = tmp_path / "theirs.gguf"
    subprocess.run([TOOLS / "llama-quantize", whole, theirs, kind, "1"], check=True, capture_output=True)
    found = user.json("import", theirs)
    assert (found["path"], found["weight_type"]) == (str(theirs), kind.lower())
    expected = np.array(llama_cpp(theirs, ["The miller"])[1])
    widened = llama_cpp(user.imports(theirs, "--quantize", "f32"), ["The miller"])[1]
    assert np.abs(widened - expected).max() < 0.03 * np.ptp(expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:2000], "ends inside its header"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: data.replace(b"llama", b"lemur"), "unknown model architecture: 'lemur'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_uq"), "blk.1.ffn_up.weight"),
        (lambda data: data.replace(b"<0x41>", b"<0x42>"), "holds '<0x42>' twice"),
    ],
)
def test_a_damaged_file(damage, message, user, whole, tmp_path):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(whole.read_bytes()))
    error = user.error("import", path)
    assert message in error and str(path) in error
