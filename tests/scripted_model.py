"""A real GGUF whose next token depends only on the last one, so that it says what a test wants."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

END = "<|end_of_test|>"
WIDTH = 64
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _spelling(piece: bytes) -> str:
    """As byte-level BPE writes it."""
    shifted = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return "".join(chr(256 + shifted.index(byte) if byte in shifted else byte) for byte in piece)


def _add_vocabulary(
    writer: gguf.GGUFWriter,
    template: str,
    control: Sequence[str],
    added: Sequence[str],
    pieces: Sequence[bytes],
) -> dict[str | bytes, int]:
    plain = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"\0\0", *pieces]))
    marked = [END, *control, *added]
    tokens: list[str | bytes] = [*plain, *marked]
    ids = {token: index for index, token in enumerate(tokens)}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*map(_spelling, plain), *marked])
    writer.add_token_merges([" ".join(_spelling(b"\0\0"))])
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.NORMAL] * len(plain) + [kinds.CONTROL] * (1 + len(control)) + [kinds.USER_DEFINED] * len(added)
    )
    writer.add_bos_token_id(ids[END])
    writer.add_eos_token_id(ids[END])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    return ids


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(
    path: Path,
    template: str = CHATML,
    control: Sequence[str] = ("<|im_start|>", "<|im_end|>"),
    added: Sequence[str] = (),
    pieces: Sequence[bytes] = (),
    follows: Mapping[str | bytes, str | bytes] | None = None,
    keys: Mapping[str, float] | None = None,
) -> dict[str | bytes, int]:
    """Gives the token ids. The first 256 are the bytes, and text is never tokenized into `pieces`.

    A token that `follows` does not name is followed by END.
    """
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_context_length(131072)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-6)
    ids = _add_vocabulary(writer, template, control, added, pieces)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    embeddings, head = np.zeros((2, len(ids), WIDTH), np.float32)
    embeddings[:, 0] = 1
    head[ids[END], 0] = 8
    for column, (last, following) in enumerate((follows or {}).items(), 1):
        embeddings[ids[last]] = np.eye(WIDTH)[column]
        head[ids[following], column] = 8
    tensors = {"token_embd": embeddings, "output": head, "output_norm": np.ones(WIDTH, np.float32)}
    for layer in range(2):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = np.zeros((WIDTH, WIDTH), np.float32)
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}"] = np.ones(WIDTH, np.float32)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    _finish(writer)
    return ids


def _writer_with_keys(reader: gguf.GGUFReader, path: Path, keeps: Callable[[str], bool]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if field.contents() != [] and not key.startswith(("GGUF.", "general.architecture")) and keeps(key):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    return writer


def rewrite(
    source: Path,
    path: Path,
    keys: Mapping[str, int | str | None],
    tensors: Mapping[str, np.ndarray] | None = None,
) -> Path:
    """Copies a model with some keys changed, or removed by None, and with more tensors."""
    reader = gguf.GGUFReader(source)
    writer = _writer_with_keys(reader, path, lambda key: key not in keys)
    for key, value in keys.items():
        if value is not None:
            writer.add_string(key, value) if isinstance(value, str) else writer.add_uint32(key, value)
    for name, data in [
        *((tensor.name, np.array(tensor.data)) for tensor in reader.tensors),
        *(tensors or {}).items(),
    ]:
        writer.add_tensor(name, data)
    _finish(writer)
    return path


def with_byte_vocabulary(source: Path, path: Path, template: str) -> None:
    """Copies a model of random weights, so that it can chat in a long context."""
    reader = gguf.GGUFReader(source)
    writer = _writer_with_keys(
        reader,
        path,
        lambda key: not key.startswith("tokenizer.") and not key.endswith((".context_length", ".vocab_size")),
    )
    writer.add_context_length(131072)
    rows = len(_add_vocabulary(writer, template, ["<|im_start|>", "<|im_end|>"], [], []))
    for tensor in reader.tensors:
        has_token_rows = tensor.name in ("token_embd.weight", "output.weight", "output.bias")
        data = np.array(tensor.data)
        writer.add_tensor(tensor.name, np.resize(data, (rows, *data.shape[1:])) if has_token_rows else data)
    _finish(writer)
