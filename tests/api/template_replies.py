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


def render(source, functions, turns):
    tools = [{"type": "function", "function": function} for function in functions]
    options = {"tools": tools, "chat_template": source, "add_generation_prompt": not turns}
    return render_jinja_template(
        [HELLO + turns], **options, bos_token="", eos_token="", enable_thinking=True
    )[0][0]


def after_prompt(source, functions, **turn):
    whole = render(source, functions, [{"role": "assistant"} | turn])
    return whole[len(os.path.commonprefix([render(source, functions, []), whole])) :]


def from_template(source, functions, calls):
    listed = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT) | {"content": TEXT}
    turn_end = after_prompt(source, functions, **turn).partition(TEXT)[2]
    return after_prompt(source, functions, tool_calls=listed, **turn).removesuffix(turn_end)


NO_CALLS = "ibm-granite-granite-3.3-2B-Instruct"  # It shows none, so llama.cpp cannot learn their form.


def written_out(calls):
    """By the start of a template's name, where transformers cannot run it or it shows no whole reply."""

    def each(form, between="", most=None):
        return between.join(
            form.replace("NAME", name)
            .replace("INDEX", str(index))
            .replace("ARGUMENTS", json.dumps(arguments, ensure_ascii=False))
            for index, (name, arguments) in enumerate(calls[:most])
        )

    def in_python(name, arguments):
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    named = '{"name": "NAME", "arguments": ARGUMENTS}'
    tagged = TEXT + each(f"\n<tool_call>\n{named}\n</tool_call>")
    thought_end = f"{THOUGHT}\n</think>\n\n"
    r1_call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>"
    r1 = f"{thought_end}{TEXT}<｜tool▁calls▁begin｜>" + each(r1_call, "\n") + "<｜tool▁calls▁end｜>"
    pythonic = f"{TEXT}<|tool_call_start|>[{', '.join(in_python(*call) for call in calls)}]<|tool_call_end|>"
    harmony = (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
        f"<|channel|>commentary<|message|>{TEXT}<|end|><|start|>assistant"
    )
    harmony_call = " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>ARGUMENTS"
    return {
        "CohereForAI-c4ai-command-r-plus": "Action:\n```json\n["
        + each('{"tool_name": "NAME", "parameters": ARGUMENTS}', ", ")
        + "]```",
        "HuggingFaceTB-SmolLM3": f"<think>\n{thought_end}{tagged}",
        "Kimi-K2": f"<think>{THOUGHT}</think>{TEXT}<|tool_calls_section_begin|>"
        + each(
            "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        "LFM2-8B": pythonic,
        "LFM2.5-8B": f"<think>{THOUGHT}</think>{pythonic}",  # Its template escapes no quote.
        "LFM2.5-Instruct": pythonic,
        "LFM2.5-VL": f"<think>{THOUGHT}</think>{pythonic}",
        "NVIDIA-Nemotron-Nano-v2": f"{thought_end}{TEXT}\n<TOOLCALL>[{each(named, ', ')}]</TOOLCALL>",
        "Qwen-QwQ": thought_end + tagged,
        "deepseek-ai-DeepSeek-R1-Distill-Llama": thought_end + tagged,
        "deepseek-ai-DeepSeek-R1-Distill-Qwen": r1,
        "fireworks": f"{TEXT} functools[{each(named, ', ')}]",
        "google-gemma-2": tagged,
        NO_CALLS: f"<think>{THOUGHT}</think>{TEXT}",
        "llama-cpp-deepseek-r1": r1,
        "llama-cpp-rwkv": thought_end + tagged,
        "llm-jp": harmony + each(harmony_call, "<|end|><|start|>assistant"),
        "meetkai-functionary-medium-v3.2": f"all\n{TEXT}" + each(">>>NAME\nARGUMENTS"),
        "meta-llama": each('{"name": "NAME", "parameters": ARGUMENTS}', most=1),
        "microsoft-Phi": tagged,
        "openai-gpt-oss": harmony + each(harmony_call, most=1),
    }


NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma")
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja")) if not NOT_FOR_CHAT.search(path.stem)]
END_TOKENS = re.compile(r"(<\|END_OF_TURN_TOKEN\|>|<\|tool_response>|<\|eom_id\|>).*", re.DOTALL)


def reply_of(name, functions=FUNCTIONS, calls=CALLS):
    for start, reply in written_out(calls).items():
        if name.startswith(start):
            return reply
    reply = END_TOKENS.sub("", from_template((FOLDER / f"{name}.jinja").read_text(), functions, calls))
    if name.startswith("google-gemma-4"):  # Its history puts the text last.
        return reply.replace(TEXT, "").replace("<channel|>", f"<channel|>{TEXT}")
    if name.startswith("tencent"):  # It thinks only if it is given an effort.
        return reply[reply.index(TEXT) : reply.index("<｜hy_eos")]
    if name.startswith("thinkingmachines"):
        return reply + "<|end_message|>"
    return THOUGHT + reply if reply.startswith("</think>") else reply
