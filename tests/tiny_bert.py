"""Writes a one-layer BERT of random weights, as sentence-transformers saves one."""

import json
from unicodedata import normalize

import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer


def module(kind, path):
    return {"name": path or "0", "path": path, "type": f"sentence_transformers.models.{kind}"}


USUAL_MODULES = [module("Transformer", ""), module("Pooling", "1_Pooling")]


def write_bert(folder, texts=(), files=None, added=(), seed=0, ranks=False, **tokenizer_settings):
    """A BERT of random weights that can spell `texts`, in either case, composed or not.

    An object in `files` is merged into the JSON file of that name.
    """
    letters = {
        letter for text in texts for form in ("NFC", "NFD") for letter in normalize(form, text + text.lower())
    }
    pieces = [start + letter for letter in sorted(letters) if letter.isprintable() for start in ("", "##")]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "mill", "##race", *pieces]
    tokenizer = BertTokenizer({piece: index for index, piece in enumerate(vocabulary)}, **tokenizer_settings)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, num_labels=1, **sizes)
    (BertForSequenceClassification if ranks else BertModel)(config).save_pretrained(folder)
    usual = {
        "modules.json": USUAL_MODULES,
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": "mean"},
    }
    for name, content in [*({} if ranks else usual).items(), *(files or {}).items()]:
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        merges = path.exists() and isinstance(content, dict)
        path.write_text(json.dumps(json.loads(path.read_text()) | content if merges else content))
    return folder
