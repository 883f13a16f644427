"""Embedding and reranking models, real and tiny, and texts to try them on."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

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
SCRIPTS = {
    "Latin": "Đường đến cối xay nước ở İstanbul, Straße № 5 — ǅ ﬁn…",
    "Greek": "Ο ΜΎΛΟΣ γυρίζει με το νερό· ᾍδης;",
    "Cyrillic": "Водяная мельница стоит у ручья, её колёса — «живые».",
    "Armenian": "Ջրաղացը պտտվում է գետի ուժով։ և",
    "Georgian": "წისქვილი მდინარის პირას დგას",
    "Hebrew": "טַחֲנַת הַמַּיִם עומדת על־יד הנהר",
    "Arabic": "تَدُورُ الطاحونةُ بقوّة الماء، أليس كذلك؟ می\u200cچرخد",
    "Devanagari": "पनचक्की नदी के पानी से चलती है। क़िला",
    "Bengali": "নদীর জলে কলের চাকা ঘোরে কৌতুক",
    "Gurmukhi": "ਚੱਕੀ ਪਾਣੀ ਨਾਲ ਚੱਲਦੀ ਹੈ",
    "Gujarati": "પાણીથી ઘંટી ચાલે છે",
    "Tamil": "ஆற்று நீரால் சக்கரம் சுழல்கிறது கொடு",
    "Telugu": "నీటితో చక్రం తిరుగుతుంది",
    "Kannada": "ನೀರಿನಿಂದ ಚಕ್ರ ತಿರುಗುತ್ತದೆ",
    "Malayalam": "വെള്ളം കൊണ്ട് ചക്രം കറങ്ങുന്നു",
    "Sinhala": "ජලයෙන් රෝදය කැරකේ",
    "Thai": "กังหันน้ำหมุนด้วยแรงของแม่น้ำ",
    "Tibetan": "ཆུ་འཐག་འཁོར་གྱི་འདུག།",
    "Myanmar": "ရေဖြင့် ဘီးလည်သည်။",
    "Khmer": "កង់វិលដោយទឹក",
    "Ethiopic": "ወፍጮው በውሃ ይዞራል።",
    "Hangul": "물레방아가 강물의 힘으로 돕니다 서울",
    "Han": "水磨坊靠河水转动，豈不是？𠀋",
    "Kana": "みずぐるまがゴトゴト、ﾊﾟﾀﾊﾟﾀ。",
    "Symbols": "👩\u200d🔬 ❤️ ∑x²≤∞ a\u00adb\u00a0c\x00d\x85e\u2028f\ufffdg\ue000h",
    "Long words": "x" * 100 + " " + "é" * 101 + " " + "9f3c07ab" * 700,
}


def reference_embeddings(texts: list[str], model: str | Path = EMBEDDER) -> tuple[Any, int]:
    """The vectors of sentence-transformers, and the number of tokens."""
    encoder = SentenceTransformer(str(model))
    return encoder.encode(texts), sum(
        len(one) for one in encoder.encode(texts, output_value="token_embeddings")
    )


def reference_scores(query: str, documents: list[str], **settings: Any) -> Any:
    return CrossEncoder(RERANKER, **settings).predict([(query, document) for document in documents])


def module(kind: str, path: str) -> dict[str, str]:
    return {"name": path or "0", "path": path, "type": f"sentence_transformers.models.{kind}"}


USUAL_MODULES = [module("Transformer", ""), module("Pooling", "1_Pooling")]


def write_bert(
    folder: Path,
    texts: Sequence[str] = (),
    files: Mapping[str, Any] | None = None,
    added: Sequence[Any] = (),
    seed: int = 0,
    ranks: bool = False,
    **tokenizer_settings: Any,
) -> Path:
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
