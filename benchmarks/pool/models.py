"""Two language models, an embedder and a reranker at once on three workers, beside sentence-transformers."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.api.common import CHAT_MODEL, conclude
from tests.serving.cluster import Cluster, import_model
from tests.serving.encoders import DOCUMENTS, EMBEDDER, QUERY, RERANKER, TEXTS


def main() -> None:
    writers = [
        str(import_model(name, "q8_0")) for name in (CHAT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct")
    ]
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve(writers[0], writers[1], EMBEDDER, RERANKER, "--wait-for", 3, "--context", 1024)
        for name in "abc":
            cluster.worker(name, "--memory", "500MB")
        cluster.wait_healthy()

        def post(path: str, body: object) -> Any:
            with cluster.open(path, body) as response:
                return json.load(response)

        with ThreadPoolExecutor() as threads:
            texts = [
                threads.submit(cluster.complete, "The capital of France is", 8, model=name)
                for name in writers
            ]
            embedded = threads.submit(post, "/v1/embeddings", {"model": EMBEDDER, "input": TEXTS + DOCUMENTS})
            ranked = threads.submit(
                post, "/v1/rerank", {"model": RERANKER, "query": QUERY, "documents": DOCUMENTS}
            )
        holders = [
            (Path(node["model"]).name[:26], node["name"], node["layers"])
            for node in cluster.describe()["nodes"]
            if node["layers"]
        ]
    vectors = numpy.array([item["embedding"] for item in embedded.result()["data"]])
    cosine = (vectors * SentenceTransformer(EMBEDDER).encode(TEXTS + DOCUMENTS)).sum(axis=1).min()
    order = [int(item["corpus_id"]) for item in CrossEncoder(RERANKER).rank(QUERY, DOCUMENTS)]
    checks = {
        "Both language models name Paris": all("Paris" in text.result() for text in texts),
        "Every cosine is above 0.999": bool(cosine > 0.999),
        "The reranker's order is the same": [item["index"] for item in ranked.result()["results"]] == order,
    }
    conclude({"Holders": holders, "The least cosine": f"{cosine:.6f}"}, checks)


if __name__ == "__main__":
    main()
