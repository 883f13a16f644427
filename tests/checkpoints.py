"""Tiny seeded checkpoints that transformers saves, each with a small trained tokenizer.

    folder = checkpoints.checkpoint("qwen3")     # for AutoModelForCausalLM and for `millrace`
    path = checkpoints.gguf("qwen3", "f32")      # imported by build/bin/millrace
    ids = checkpoints.tokenizer("qwen3").encode(text).ids

They are made once and kept under build/checkpoints. Run this file to make all of them.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / "build" / "checkpoints" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]

VOCABULARY = 640  # More rows than the tokenizers have tokens, as in many real models.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# A short original context, so that scaling changes the logits of a short prompt.
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 50000.0}
YARN_ROPE = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 10000.0,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

# Name: transformers' model type, the kind of tokenizer, and the config.
RECIPES = {
    "llama": ("llama", "sentencepiece", SIZES | {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", "metaspace", SIZES | {"sliding_window": 256}),
    "qwen2": ("qwen2", "qwen", SIZES | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen", SIZES | {"head_dim": 64}),
    "qwen3moe": ("qwen3_moe", "qwen", SIZES | EXPERTS | {"norm_topk_prob": True}),
    "gpt2": (
        "gpt2",
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 512},
    ),
    "llama-linear": (
        "llama",
        "llama3",
        SIZES | {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2-yarn": ("qwen2", "qwen", SIZES | {"rope_parameters": YARN_ROPE}),
    "qwen3moe-mixed": (
        "qwen3_moe",
        "qwen",
        SIZES | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    ),
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3moe", "gpt2"]
ALL = list(RECIPES)  # The families, and their rarer settings.

CORPUS = [
    "The miller opens the sluice, and the water runs down the race to turn the wheel.",
    "It's the weight of the water that does the work; they've known that for 2000 years.",
    "Hello world! The quick brown fox jumps over the lazy dog, again and again and again.",
    "Le café près du moulin sert des crêpes, et über dem Mühlbach steht ein großes Rad.",
    "水车在河边转动。水が水車を回します。 🙂 🌊",
    "def turn(wheel):\n    for step in range(12345):\n        wheel.angle += 0.25\n\n    return wheel",
] * 4
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sentencepiece_model():
    """The bytes of a tokenizer.model, trained with Llama 2's settings."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=560,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _sentencepiece_style(kind):
    import sentencepiece
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    trained = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    ids = {trained.id_to_piece(i): i for i in range(len(trained))}
    cuts = [(piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece))]
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    result = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if kind == "sentencepiece":
        result.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        result.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    result.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    result.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    result.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    return result, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _byte_level(kind):
    from tokenizers import (
        Regex,
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )

    result = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
    if kind != "gpt2":
        words = Regex(WORDS.replace("DIGITS", r"\p{N}" if kind == "qwen" else r"\p{N}{1,3}"))
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(words, "isolated"), result.pre_tokenizer]
        )
    if kind == "qwen":
        result.normalizer = normalizers.NFC()
    result.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    result.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=520, initial_alphabet=alphabet, show_progress=False)
    )
    result.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    result.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"] if kind == "qwen" else [])
    if kind == "llama3":
        result.add_special_tokens(["<|begin_of_text|>"])
        start = ("<|begin_of_text|>", result.token_to_id("<|begin_of_text|>"))
        result.post_processor = processors.TemplateProcessing(single=f"{start[0]} $A", special_tokens=[start])
        return result, {"bos_token": start[0], "eos_token": "<|endoftext|>"}
    return result, {"eos_token": "<|endoftext|>"}


def _save(name, folder):
    import torch
    import transformers

    model_type, kind, settings = RECIPES[name]
    trained, specials = (_sentencepiece_style if kind in ("sentencepiece", "metaspace") else _byte_level)(
        kind
    )
    template = None if name == "gpt2" else CHAT_TEMPLATE
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, chat_template=template, **specials
    ).save_pretrained(folder)

    end = trained.token_to_id(specials["eos_token"])
    start = trained.token_to_id(specials.get("bos_token", specials["eos_token"]))
    config = transformers.AutoConfig.for_model(model_type, bos_token_id=start, eos_token_id=end, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if template:
        model.generation_config.eos_token_id = [end, trained.token_to_id("<|im_end|>")]
    # Fresh norms are ones and fresh biases zeros, which would hide a mistake in either.
    random = torch.Generator().manual_seed(ALL.index(name))
    for key, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=random)
        is_norm = parameter.dim() == 1 and key.endswith("weight")
        parameter.data.copy_(1 + 0.2 * noise if is_norm else noise * (0.2 if parameter.dim() == 1 else 0.08))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="1MB" if name == "qwen3" else "1GB")


def checkpoint(name):
    """The folder of the checkpoint `name`, one of ALL. Copy it before changing it."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = CACHE / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            _save(name, unfinished)
            unfinished.rename(folder)
    return folder


def tokenizer(name):
    """The checkpoint's tokenizer.json, run by the tokenizers package exactly as it is written."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(checkpoint(name) / "tokenizer.json"))


def gguf(model, quantization="f32"):
    """The imported GGUF of a name in ALL, or of anything that `millrace import` takes."""
    source = checkpoint(model) if model in RECIPES else model
    command = [ROOT / "build" / "bin" / "millrace", "import", source, "--quantize", quantization, "--json"]
    home = {"MILLRACE_HOME": str(CACHE.parent / "imported")}
    done = subprocess.run(command, env=os.environ | home, stdout=subprocess.PIPE, check=True)
    return Path(json.loads(done.stdout)["path"])


if __name__ == "__main__":
    for recipe in ALL:
        print(checkpoint(recipe))
