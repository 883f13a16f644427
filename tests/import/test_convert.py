"""Imported files are judged by llama.cpp and by the gguf package, which share no code with the importer."""

import json
import shutil
from pathlib import Path

import checkpoints
import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

TEXTS = [
    "Le café über naïve 水车在河边 🙂🌊",
    "runs   of    spaces\n\n\tand 1234567 digits  ",
    "It's THEY'VE <|im_end|>",
    checkpoints.CORPUS[0] + checkpoints.CORPUS[1],
]


def tensors_of(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def reference_logits(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([ids])).logits[0, -1].detach().numpy()


# llama.cpp has no dense layers in a Qwen3-MoE, and always normalizes its experts' weights.
@pytest.mark.parametrize("name", [name for name in checkpoints.ALL if name != "qwen3moe-mixed"])
def test_llama_cpp_runs_an_import_as_transformers_runs_the_checkpoint(name, user, llama_cpp):
    folder = checkpoints.checkpoint(name)
    ids, logits = llama_cpp(user.imports(folder, "--quantize", "f32"), TEXTS)
    assert ids == [checkpoints.tokenizer(name).encode(text).ids for text in TEXTS]
    expected = reference_logits(folder, ids[-1])
    assert np.abs(logits - expected).max() < 1e-3 * np.ptp(expected)


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_from_the_hub(repository, llama_cpp):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError
    from tokenizers import Tokenizer

    try:
        folder = Path(hf_hub_download(repository, "config.json")).parent
    except HfHubHTTPError as refusal:
        if repository == "distilbert/distilgpt2":
            raise
        pytest.skip(f"the hub refuses {repository}: {refusal}")
    ids, logits = llama_cpp(checkpoints.gguf(repository, "f32"), TEXTS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ids == [tokenizer.encode(text).ids for text in TEXTS]
    expected = reference_logits(folder, ids[-1])
    assert np.abs(logits - expected).max() < 1e-3 * np.ptp(expected)


@pytest.mark.parametrize(("quantization", "tolerance"), [("f16", 1e-3), ("q8_0", 0.01), ("Q4_0", 0.13)])
def test_quantizing_safetensors_and_requantizing_a_gguf_agree(quantization, tolerance, user):
    exact = user.imports(checkpoints.checkpoint("llama"), "--quantize", "f32")
    direct = user.json("import", checkpoints.checkpoint("llama"), "--quantize", quantization)
    assert direct["weight_type"] == quantization.lower()
    assert (
        user.imports(direct["path"], "--quantize", quantization)
        == user.imports(direct["path"])
        == direct["path"]
    )
    again = user.imports(exact, "--quantize", quantization)
    assert Path(again).read_bytes() == Path(direct["path"]).read_bytes()
    stored = tensors_of(again)
    for name, values in tensors_of(exact).items():
        assert np.abs(stored[name] - values).max() <= tolerance * np.abs(values).max(), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_read_exactly(dtype, user, copy_of):
    folder = copy_of("qwen2")
    weights = {name: value.to(dtype) for name, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    imported = tensors_of(user.imports(folder, "--quantize", "f32"))
    assert np.array_equal(
        imported["blk.3.ffn_down.weight"], weights["model.layers.3.mlp.down_proj.weight"].float()
    )


def test_stacked_and_separate_experts_give_the_same_file(user, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.checkpoint("qwen3moe"))
    files = []
    for separate in (True, False):
        folder = shutil.copytree(checkpoints.checkpoint("qwen3moe"), tmp_path / str(separate) / "model")
        model.save_pretrained(folder, save_original_format=separate)
        assert any("gate_up_proj" in name for name in load_file(folder / "model.safetensors")) != separate
        files.append(Path(user.imports(folder)).read_bytes())
    assert files[0] == files[1]


def test_a_transformers_4_config_gives_the_same_file(user, copy_of):
    scaling = dict(checkpoints.LLAMA3_ROPE)
    old = copy_of(
        "llama",
        rope_parameters=None,
        head_dim=None,
        rope_theta=scaling.pop("rope_theta"),
        rope_scaling=scaling,
    )
    assert (
        Path(user.imports(old)).read_bytes()
        == Path(user.imports(checkpoints.checkpoint("llama"))).read_bytes()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_saves_them(encoding, user, copy_of):
    folder = copy_of("qwen3")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert (
        Path(user.imports(folder)).read_bytes()
        == Path(user.imports(checkpoints.checkpoint("qwen3"))).read_bytes()
    )


def test_a_sentencepiece_model_file(user, copy_of, llama_cpp):
    import sentencepiece

    folder = copy_of("llama")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(checkpoints.sentencepiece_model())
    reference = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert llama_cpp(user.imports(folder), TEXTS)[0] == [
        reference.encode(text, add_bos=True) for text in TEXTS
    ]


def test_vocab_and_merges_files(user, copy_of, llama_cpp):
    folder = copy_of("gpt2")
    reference = checkpoints.tokenizer("gpt2")
    (folder / "tokenizer.json").unlink()
    reference.model.save(str(folder))
    added = {token.content: id for id, token in reference.get_added_tokens_decoder().items()}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    assert llama_cpp(user.imports(folder), TEXTS)[0] == [reference.encode(text).ids for text in TEXTS]


def test_the_chat_template_and_every_end_token_are_kept(user):
    path = user.imports(checkpoints.checkpoint("qwen3"))
    ends = [checkpoints.tokenizer("qwen3").token_to_id(text) for text in ("<|endoftext|>", "<|im_end|>")]
    assert field(path, "tokenizer.chat_template") == checkpoints.CHAT_TEMPLATE
    assert field(path, "millrace.tokenizer.eos_token_ids") == ends


def test_a_sliding_window_limits_the_context(user):
    assert user.json("import", checkpoints.checkpoint("mistral"))["context"] == 256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["BertModel"]},
            "and not for 'BertModel', so this model needs a GGUF. Name a .gguf file",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq, which cannot be imported"),
        ({"hidden_act": "relu"}, "config.json: hidden_act 'relu' is not supported"),
        (
            {"rope_parameters": {"rope_type": "longrope"}},
            "rope_parameters.rope_type 'longrope' is not supported",
        ),
        ({"hidden_size": None}, "config.json: hidden_size is missing"),
        ({"hidden_size": "wide"}, "config.json: hidden_size must be a number"),
        ({"num_attention_heads": 0}, "the number of heads is 0"),
        ({"intermediate_size": 96}, "down_proj.weight is 160 x 128, but config.json makes it 96 x 128"),
        ({"num_hidden_layers": 5}, "blk.4.attn_norm.weight"),
        ({"num_hidden_layers": 3}, "tensor model.layers.3.input_layernorm.weight has no place"),
    ],
)
def test_a_config_that_cannot_be_followed(changes, message, user, copy_of):
    assert message in user.error("import", copy_of("llama", **changes))
    assert user.cached_files() == []


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def spoil_weight(folder, value):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.2.mlp.up_proj.weight"][5, 7] = value
    save_file(weights, folder / "model.safetensors")


def split_on_commas(tokenizer):
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = ","


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut(f / "model.safetensors", -1), "model.safetensors is truncated"),
        (lambda f: cut(f / "model.safetensors", 100), "model.safetensors is truncated"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: (f / "model.safetensors").unlink(), "has no .safetensors file"),
        (lambda f: spoil_weight(f, float("nan")), "blk.2.ffn_up.weight holds the value nan"),
        (lambda f: spoil_weight(f, 1e6), "only --quantize f32 can store it"),
        (lambda f: cut(f / "config.json", 50), "config.json: not valid JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda f: edit_json(f / "tokenizer.json", split_on_commas), "pattern that is not supported"),
    ],
)
def test_a_damaged_checkpoint(damage, message, user, copy_of):
    folder = copy_of("qwen2")
    damage(folder)
    assert message in user.error("import", folder)
    assert user.cached_files() == []


def test_a_missing_shard_is_named(user, copy_of):
    shard = sorted(copy_of("qwen3").glob("*.safetensors"))[1]
    shard.unlink()
    assert f"cannot read {shard}" in user.error("import", shard.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models/absent.gguf"], "no such file or folder"),
        (["../absent"], "no such file or folder"),
        (["llama2-70b"], "built-in shape, which has no weights"),
        (["a/b", "--quantize", "q3"], "choose f32, f16, q8_0 or q4_0"),
    ],
)
def test_bad_arguments(arguments, message, user):
    assert message in user.error("import", *arguments)
