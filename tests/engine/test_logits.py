"""The engine against transformers."""

import subprocess

import checkpoints
import numpy as np
import pytest
import torch
import transformers

PROGRAM = checkpoints.ROOT / "build" / "cmake" / "tests" / "engine" / "print_logits"


def engine_logits(gguf, ids, vocabulary, stages=1, new_tokens=0):
    command = [PROGRAM, gguf, *map(str, [stages, new_tokens, *ids])]
    return np.frombuffer(subprocess.check_output(command), np.float32).reshape(-1, vocabulary)


def reference_logits(source, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def error_of(actual, expected):
    """The largest difference in any row, as a share of that row's range."""
    return (np.abs(actual - expected).max(axis=1) / np.ptp(expected, axis=1)).max()


@pytest.mark.parametrize("name", checkpoints.ALL)
def test_f32_logits_match_transformers(name, monkeypatch):
    ids = np.random.default_rng(1).integers(checkpoints.VOCABULARY, size=150).tolist()
    expected = reference_logits(checkpoints.checkpoint(name), ids)
    gguf = checkpoints.gguf(name, "f32")
    errors = {"own": error_of(engine_logits(gguf, ids, checkpoints.VOCABULARY, stages=3), expected)}
    for kernels in ("portable", "ggml"):
        monkeypatch.setenv("MILLRACE_KERNELS", kernels)
        errors[kernels] = error_of(engine_logits(gguf, ids, checkpoints.VOCABULARY), expected)
    print(name, errors)
    assert all(error < 1e-3 for error in errors.values())


def test_q4_0_logits_match_those_of_the_same_weights_in_f32(tmp_path):
    small, wide = checkpoints.gguf("llama", "q4_0"), tmp_path / "wide.gguf"
    quantize = checkpoints.ROOT / "build" / "llama" / "bin" / "llama-quantize"
    subprocess.run([quantize, "--allow-requantize", small, wide, "F32"], check=True, capture_output=True)
    actual, expected = (
        engine_logits(path, range(100, 140), checkpoints.VOCABULARY) for path in (small, wide)
    )
    print(error_of(actual, expected))
    assert error_of(actual, expected) < 0.03  # Activations are rounded to 8 bits.


# Rounding differs between kernels: ggml's and ours reach 0.0018 and 0.034 on this input.
@pytest.mark.parametrize(("quantization", "limit"), [("f16", 0.0025), ("q8_0", 0.04)])
def test_quantized_logits_stay_near(quantization, limit):
    ids = list(range(100, 140))
    actual = engine_logits(checkpoints.gguf("llama", quantization), ids, checkpoints.VOCABULARY)
    assert error_of(actual, reference_logits(checkpoints.checkpoint("llama"), ids)) < limit


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_gives_transformers_logits_and_greedy_text(name):
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("The old mill by the river turns because")
    vocabulary = transformers.AutoConfig.from_pretrained(name).vocab_size
    actual = engine_logits(checkpoints.gguf(name, "f32"), ids, vocabulary, stages=2, new_tokens=31)
    greedy = actual[len(ids) - 1 :].argmax(axis=1).tolist()
    expected = reference_logits(name, ids + greedy[:-1])
    print(name, error_of(actual, expected))
    assert error_of(actual, expected) < 1e-3
    assert len(greedy) == 32
    assert greedy == expected[len(ids) - 1 :].argmax(axis=1).tolist()
