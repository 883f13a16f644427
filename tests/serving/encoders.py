"""What transformers makes of the embedding and reranking models, pooled as their authors do."""

from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A millrace carries water to the wheel.",
    "Émile's café — naïve, but ÜBER-popular!",
    "水車は川の力で回る。",
    "def f(x):\n\treturn x ** 2  # snake_case, $5 & 100%",
    "",
    "The river rose through the night, and by morning the weir had gone. " * 14,
]
QUERY = "How does a water wheel get its power?"
DOCUMENTS = [
    "Bread rises because yeast gives off gas.",
    "A water wheel is turned by the weight or the push of flowing water.",
    "Wind turbines get their power from moving air.",
    "The millrace is the channel that leads water to a mill.",
    "Wheels were first used in pottery.",
    "Hydroelectric dams drive turbines with falling water.",
    "Power corrupts.",
]


def reference_embeddings(texts: list[str]) -> tuple[Any, int]:
    """Unit vectors, and the number of tokens."""
    inputs = AutoTokenizer.from_pretrained(EMBEDDER)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    mask = inputs["attention_mask"]
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1)).numpy(), int(mask.sum())


def reference_scores(query: str, documents: list[str]) -> Any:
    inputs = AutoTokenizer.from_pretrained(RERANKER)(
        [query] * len(documents), documents, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(RERANKER)(**inputs).logits[:, 0].numpy()
