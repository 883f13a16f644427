"""Real embedding and reranking models, texts to try them on, and the reference's results."""

from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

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
