"""An embedder gives what sentence-transformers gives, or is refused by name."""

import json
import os
import subprocess

import numpy
import pytest
from langchain_openai import OpenAIEmbeddings
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.serving.cluster import MILLRACE, Cluster, import_model
from tests.serving.encoders import (
    DOCUMENTS,
    EMBEDDER,
    QUERY,
    RERANKER,
    SCRIPTS,
    reference_embeddings,
    reference_scores,
)
from tests.tiny_bert import USUAL_MODULES, module, write_bert

SETTINGS = "config_sentence_transformers.json"
SENTENCES = [*SCRIPTS.values(), "The Millrace, the SPILLWAY and a spillways [Q] or [q]"]


def post(cluster, path, **body):
    with cluster.open(path, body) as response:
        return json.load(response)


def embed(cluster, texts, **more):
    reply = post(cluster, "/v1/embeddings", input=texts, **more)
    assert "error" not in reply, reply
    return numpy.array([item["embedding"] for item in reply["data"]]), reply["usage"]["prompt_tokens"]


def serve(cluster, *arguments):
    cluster.serve(*arguments, "--workers", 1, "--threads", 1)
    cluster.wait_healthy()
    return cluster


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("real")) as cluster:
        yield serve(cluster, EMBEDDER, RERANKER)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_text_gives_the_vector_of_its_own_token_ids(real, script):
    ids = AutoTokenizer.from_pretrained(EMBEDDER)(SCRIPTS[script])["input_ids"]
    vectors, tokens = embed(real, [SCRIPTS[script], ids])
    assert tokens == 2 * len(ids) and vectors[0].tolist() == vectors[1].tolist()


HONOURED = {
    "usual": {},
    "cased": {"do_lower_case": False},
    "cased without accents": {"do_lower_case": False, "strip_accents": True},
    "lowered with accents": {"strip_accents": False},
    "lowered by sentence-transformers": {
        "do_lower_case": False,
        "files": {"sentence_bert_config.json": {"do_lower_case": True}},
    },
    "Chinese in words": {"tokenize_chinese_chars": False},
    "the tokenizer's own file": {
        "do_lower_case": False,
        "files": {
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True}
        },
    },
    "added tokens": {"added": ["Spillway", "mill", "नदी", AddedToken("[Q]", special=True, normalized=False)]},
    "pooling elsewhere": {
        "files": {
            "modules.json": [USUAL_MODULES[0], module("Pooling", "pool"), module("Normalize", "unit")],
            "pool/config.json": {"embedding_dimension": 32, "pooling_mode": "cls"},
        }
    },
    "last token": {"files": {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}},
    "default prompt": {"files": {SETTINGS: {"prompts": {"query": "mill: "}, "default_prompt_name": "query"}}},
    "fewer dimensions": {"files": {SETTINGS: {"truncate_dim": 8}}},
    "dot product": {"files": {SETTINGS: {"similarity_fn_name": "dot"}}},
    "short passages": {"files": {"sentence_bert_config.json": {"max_seq_length": 12}}},
    "cut at the start": {
        "model_max_length": 12,
        "files": {"tokenizer_config.json": {"truncation_side": "left"}},
    },
}


@pytest.mark.parametrize("case", HONOURED)
def test_a_folders_settings_are_honoured(cluster, tmp_path, case):
    folder = write_bert(tmp_path / "model", SENTENCES, **HONOURED[case])
    vectors, tokens = embed(serve(cluster, folder, "--quantize", "f32", "--truncate-embeddings"), SENTENCES)
    expected, expected_tokens = reference_embeddings(SENTENCES, folder)
    if case != "dot product":
        expected /= numpy.linalg.norm(expected, axis=1, keepdims=True)
    assert tokens == expected_tokens
    assert vectors == pytest.approx(expected, abs=2e-3)


def after_pooling(kind, path):
    return {"modules.json": [*USUAL_MODULES, module(kind, path)]}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (after_pooling("Dense", "2_Dense_16"), "module Dense"),
        (after_pooling("LayerNorm", "2_LayerNorm"), "module LayerNorm"),
        ({"modules.json": [module("Router", ""), USUAL_MODULES[1]]}, "Router"),
        ({"modules.json": USUAL_MODULES[:1]}, "no Pooling"),
        ({"modules.json": "Transformer"}, "modules.json"),
        ({"1_Pooling/config.json": {"pooling_mode": "max"}}, "pooling_mode"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "cls"]}}, "pooling_mode"),
        (
            {
                "1_Pooling/config.json": {"include_prompt": False},
                SETTINGS: {"prompts": {"query": "mill: "}, "default_prompt_name": "query"},
            },
            "include_prompt",
        ),
        ({SETTINGS: {"model_type": "SparseEncoder"}}, "model_type"),
        ({"sentence_bert_config.json": {"tokenizer_args": {"padding_side": "left"}}}, "tokenizer_args"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "tokenizer_class"),
        ({"tokenizer.json": {"normalizer": {"type": "NFKC"}}}, "normalizer"),
        ({"config.json": {"is_decoder": True}}, "is_decoder"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"adapter_config.json": {"peft_type": "LORA"}, "adapter_model.safetensors": ""}, "adapter"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, files, named):
    command = [MILLRACE, "import", write_bert(tmp_path / "model", files=files)]
    done = subprocess.run(
        command, env=os.environ | {"MILLRACE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 2 and named in done.stderr


def test_a_vector_is_finite_or_an_error(cluster, tmp_path):
    folder = write_bert(tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["encoder.layer.0.attention.self.value.bias"][0] = 1e5  # More than 16 bits can hold.
    weights["encoder.layer.0.attention.output.dense.weight"][:, 0] *= 1e-4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (vector,), _ = embed(serve(cluster, folder, "--quantize", "f32"), ["mill"])
    (expected,), _ = reference_embeddings(["mill"], folder)
    assert vector @ expected / numpy.linalg.norm(expected) > 0.9999

    weights["encoder.layer.0.output.LayerNorm.weight"][:] = (
        3e38  # Its results are more than 32 bits can hold.
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert post(serve(cluster, folder), "/v1/embeddings", input="mill")["error"]["code"] == "not_finite"


def test_a_file_that_changes_while_it_is_served_changes_no_vector(cluster, tmp_path):
    first, second = (
        import_model(write_bert(tmp_path / str(seed), seed=seed), "f32").read_bytes() for seed in (1, 2)
    )
    served = tmp_path / "model.gguf"
    served.write_bytes(first)
    cluster.serve(served, "--max-wait", "2s")
    cluster.worker("a", "--model", served)
    before = embed(cluster, ["mill"])[0].tolist()
    for content in (second[:1000], second):
        served.write_bytes(content)
        assert embed(cluster, ["mill"])[0].tolist() == before
    cluster.workers["a"].kill()
    cluster.worker("b", "--model", served)
    assert "error" in post(cluster, "/v1/embeddings", input="mill")
    with cluster.open("/health") as response:
        assert "model.gguf has changed" in json.load(response)["detail"]


def test_ids_of_another_vocabulary_are_refused_unless_they_are_allowed(real, cluster):
    foreign = [[791, 2606, 10800], [100_000]]
    for ids in foreign:
        message = post(real, "/v1/embeddings", input=[ids])["error"]["message"]
        assert "check_embedding_ctx_length=False" in message and "--allow-raw-token-ids" in message
    client = OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{real.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    assert client.embed_query(QUERY) == pytest.approx(embed(real, QUERY)[0][0].tolist())
    assert embed(serve(cluster, EMBEDDER, "--allow-raw-token-ids"), foreign[:1])[1] == 3


def test_a_long_text_is_cut_only_as_asked(real):
    text = "oak " * 300 + "river " * 300
    assert "--truncate-embeddings" in post(real, "/v1/embeddings", input=text)["error"]["message"]
    ids = AutoTokenizer.from_pretrained(EMBEDDER)(text)["input_ids"]
    for side, kept in [("right", "oak " * 4), ("left", "river " * 4)]:
        vectors, _ = embed(real, [text, ids, kept], truncate_prompt_tokens=6, truncation_side=side)
        assert vectors[0].tolist() == vectors[1].tolist() == vectors[2].tolist()


def logits(cluster, query, documents, **more):
    results = post(cluster, "/v1/rerank", query=query, documents=documents, **more)["results"]
    scores = numpy.array(
        [result["relevance_score"] for result in sorted(results, key=lambda one: one["index"])]
    )
    return numpy.log(scores / (1 - scores))


@pytest.mark.parametrize("most", [12, 16, 23])
def test_a_long_pair_is_cut_as_sentence_transformers_cuts_it(real, most):
    expected = reference_scores(QUERY, DOCUMENTS, max_length=most)
    assert logits(real, QUERY, DOCUMENTS, truncate_prompt_tokens=most) == pytest.approx(expected, abs=0.05)


def test_a_query_and_a_document_may_have_limits_of_their_own(real):
    cut = logits(
        real, "water wheel power", ["the mill turns slowly"], max_tokens_per_query=2, max_tokens_per_doc=3
    )
    assert cut == logits(real, "water wheel", ["the mill turns"])


@pytest.mark.parametrize(
    "body", [{"add_special_tokens": False}, {"truncation_side": "middle"}, {"task": "retrieval.query"}]
)
def test_a_parameter_that_would_change_the_answer_is_refused(real, body):
    for path in ("/v1/embeddings", "/v1/rerank"):
        assert post(real, path, input="a", query="a", documents=["b"], **body)["error"]["param"] in body
