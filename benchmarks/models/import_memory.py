"""Peak memory and speed of importing a checkpoint with Llama 3.1 70B's dimensions.

The weights are a sparse file of zeros, so only the imported GGUF takes room on disk: 2.2 GB for one layer in
q4_0, and 0.48 GB for each further one. Exits with 1 if the import needs 2 GB of memory or more.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MILLRACE = Path(__file__).resolve().parents[2] / "build" / "bin" / "millrace"
WIDTH, HIDDEN, KEYS, VOCABULARY = 8192, 28672, 1024, 128256
LAYER = {
    "input_layernorm": [WIDTH],
    "post_attention_layernorm": [WIDTH],
    "self_attn.q_proj": [WIDTH, WIDTH],
    "self_attn.k_proj": [KEYS, WIDTH],
    "self_attn.v_proj": [KEYS, WIDTH],
    "self_attn.o_proj": [WIDTH, WIDTH],
    "mlp.gate_proj": [HIDDEN, WIDTH],
    "mlp.up_proj": [HIDDEN, WIDTH],
    "mlp.down_proj": [WIDTH, HIDDEN],
}


def write_weights(path: Path, layers: int) -> int:
    shapes = {
        "model.embed_tokens": [VOCABULARY, WIDTH],
        "lm_head": [VOCABULARY, WIDTH],
        "model.norm": [WIDTH],
    }
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in LAYER.items()}
    entries, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return end


def write_settings(folder: Path, layers: int) -> None:
    """With as many tokens and merges as Llama 3 has, since the tokenizer is what takes the memory."""
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
    }
    config |= {
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "tokenizer.json").open("w") as file:
        file.write('{"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"t": 0')
        file.writelines(f', "t{i}": {i}' for i in range(1, VOCABULARY))
        file.write('}, "merges": [["t", "0"]')
        file.writelines(f', ["t{i // 10}", "{i % 10}"]' for i in range(280_000))
        file.write("]}}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="the real model has 80")
    parser.add_argument("--quantize", default="q4_0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        size = write_weights(folder / "model.safetensors", arguments.layers)
        write_settings(folder, arguments.layers)
        start = time.monotonic()
        command = [str(MILLRACE), "import", str(folder), "--quantize", arguments.quantize]
        subprocess.run(
            command, env=os.environ | {"MILLRACE_HOME": scratch}, check=True, stdout=subprocess.DEVNULL
        )
        seconds = time.monotonic() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{size / 1e9:.1f} GB of BF16 imported in {seconds:.1f} s, peak memory {peak / 1e6:.0f} MB")
    return int(peak >= 2e9)


if __name__ == "__main__":
    sys.exit(main())
