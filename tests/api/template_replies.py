"""How the model of each of llama.cpp's templates writes a thought, text and two calls.

It is read from the template, run by transformers, wherever that shows a whole reply.
"""

import json
import os
import re

from transformers.utils.chat_template_utils import render_jinja_template

from tests.api.scripted import HELLO, ROOT

FOLDER = ROOT / "build" / "deps" / "llama.cpp" / "models" / "templates"
THOUGHT = "Both towns matter, so I ask twice."
TEXT = "Let me look that up, café 水车."
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("weather_alerts", {"city": "Den Haag", "days": 13})]
PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A town.", "pattern": "^[A-Z][a-zA-Zü ]{1,9}$"},
        "days": {"type": "integer", "description": "How long.", "minimum": 1, "maximum": 14},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": name, "description": "Looks it up.", "parameters": PLACE} for name, _ in CALLS]


def render(source, turns):
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    options = {"tools": tools, "chat_template": source, "add_generation_prompt": not turns}
    return render_jinja_template(
        [HELLO + turns], **options, bos_token="", eos_token="", enable_thinking=True
    )[0][0]


def after_prompt(source, **turn):
    whole = render(source, [{"role": "assistant"} | turn])
    return whole[len(os.path.commonprefix([render(source, []), whole])) :]


def from_template(source):
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(CALLS)
    ]
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT)
    turn_end = after_prompt(source, content=TEXT, **thought).partition(TEXT)[2]
    return after_prompt(source, content=TEXT, tool_calls=calls, **thought).removesuffix(turn_end)


def each(form, between=""):
    """The calls, with NAME, ARGUMENTS and INDEX filled in."""
    return between.join(
        form.replace("NAME", name)
        .replace("ARGUMENTS", json.dumps(arguments, ensure_ascii=False))
        .replace("INDEX", str(index))
        for index, (name, arguments) in enumerate(CALLS)
    )


NAMED = '{"name": "NAME", "arguments": ARGUMENTS}'
TAGGED = TEXT + each(f"\n<tool_call>\n{NAMED}\n</tool_call>")
THOUGHT_END = f"{THOUGHT}\n</think>\n\n"
KIMI = (
    f"<think>{THOUGHT}</think>{TEXT}<|tool_calls_section_begin|>"
    + each("<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>")
    + "<|tool_calls_section_end|>"
)
R1 = (
    f"{THOUGHT_END}{TEXT}<｜tool▁calls▁begin｜>"
    + each(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>", "\n"
    )
    + "<｜tool▁calls▁end｜>"
)
PYTHONIC = (
    f"{TEXT}<|tool_call_start|>"
    '[weather(city="Zürich", days=2), weather_alerts(city="Den Haag", days=13)]<|tool_call_end|>'
)
HARMONY = (
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary<|message|>{TEXT}<|end|>"
    "<|start|>assistant"
)
HARMONY_CALL = " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>ARGUMENTS"

NO_CALLS = "ibm-granite-granite-3.3-2B-Instruct"  # It shows none, so llama.cpp cannot learn their form.
# By the start of a template's name, where transformers cannot run it or it shows no whole reply.
WRITTEN_OUT = {
    "CohereForAI-c4ai-command-r-plus": "Action:\n```json\n["
    + each('{"tool_name": "NAME", "parameters": ARGUMENTS}', ", ")
    + "]```",
    "HuggingFaceTB-SmolLM3": f"<think>\n{THOUGHT_END}{TAGGED}",
    "Kimi-K2": KIMI,
    "LFM2-8B": PYTHONIC,
    "LFM2.5-Instruct": PYTHONIC,
    "LFM2.5-VL": f"<think>{THOUGHT}</think>{PYTHONIC}",
    "NVIDIA-Nemotron-Nano-v2": f"{THOUGHT_END}{TEXT}\n<TOOLCALL>[{each(NAMED, ', ')}]</TOOLCALL>",
    "Qwen-QwQ": THOUGHT_END + TAGGED,
    "deepseek-ai-DeepSeek-R1-Distill-Llama": THOUGHT_END + TAGGED,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen": R1,
    "fireworks": f"{TEXT} functools[{each(NAMED, ', ')}]",
    "google-gemma-2": TAGGED,
    NO_CALLS: f"<think>{THOUGHT}</think>{TEXT}",
    "llama-cpp-deepseek-r1": R1,
    "llama-cpp-rwkv": THOUGHT_END + TAGGED,
    "llm-jp": HARMONY + each(HARMONY_CALL, "<|end|><|start|>assistant"),
    "meetkai-functionary-medium-v3.2": f"all\n{TEXT}" + each(">>>NAME\nARGUMENTS"),
    "meta-llama": each('{"name": "NAME", "parameters": ARGUMENTS}', "\n").split("\n")[0],
    "microsoft-Phi": TAGGED,
    "openai-gpt-oss": HARMONY + each(HARMONY_CALL, "\0").split("\0")[0],
}
NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma")
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja")) if not NOT_FOR_CHAT.search(path.stem)]
END_TOKENS = re.compile(r"(<\|END_OF_TURN_TOKEN\|>|<\|tool_response>|<\|eom_id\|>).*", re.DOTALL)


def reply_of(name):
    for start, reply in WRITTEN_OUT.items():
        if name.startswith(start):
            return reply
    reply = END_TOKENS.sub("", from_template((FOLDER / f"{name}.jinja").read_text()))
    if name.startswith("google-gemma-4"):  # Its history puts the text last.
        return reply.replace(TEXT, "").replace("<channel|>", f"<channel|>{TEXT}")
    if name.startswith("tencent"):  # It thinks only if it is given an effort.
        return reply[reply.index(TEXT) : reply.index("<｜hy_eos")]
    if name.startswith("thinkingmachines"):
        return reply + "<|end_message|>"
    return THOUGHT + reply if reply.startswith("</think>") else reply
