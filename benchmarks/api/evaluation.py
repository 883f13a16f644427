"""lm-eval's log-likelihoods through /v1/completions, beside those of its own transformers back end.

Run it with `make check-clients`.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lm_eval

from benchmarks.api.common import CHAT_MODEL, conclude, two_stages

TOLERANCE = 0.01
CAPITALS = {
    "France": "Paris", "Norway": "Oslo", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima",
    "Iceland": "Reykjavík", "Argentina": "Buenos Aires", "Egypt": "Cairo", "Canada": "Ottawa",
    "Poland": "Warsaw",
}  # fmt: skip


def log_likelihoods(questions: Path, back_end: str, **settings: Any) -> list[float]:
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": [f"It is {city}." for city in CAPITALS.values()],
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    samples = lm_eval.simple_evaluate(back_end, settings, tasks=[task], device="cpu")["samples"]["capitals"]
    return [score for sample in samples for score, _ in sample["filtered_resps"]]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        two_stages(CHAT_MODEL, "--alias", "local", quantization="f16") as cluster,
    ):
        questions = Path(folder, "questions.jsonl")
        questions.write_text(
            "\n".join(json.dumps({"country": name, "answer": i}) for i, name in enumerate(CAPITALS))
        )
        url = f"{cluster.url}/v1/completions"
        ours = log_likelihoods(
            questions, "local-completions", model="local", tokenizer=CHAT_MODEL, base_url=url
        )
        theirs = log_likelihoods(questions, "hf", pretrained=CHAT_MODEL, dtype="float32")
    worst = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    figures = {
        "lm-eval": version("lm-eval"),
        "Log-likelihoods": len(ours),
        "Largest difference": f"{worst:.2%}",
    }
    conclude(figures, {"Each is within 1% of transformers'": worst <= TOLERANCE})


if __name__ == "__main__":
    main()
