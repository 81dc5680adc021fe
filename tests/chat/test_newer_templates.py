"""Each published template's own turns can be written under the constraint and are read back, whatever its markers."""

import re
from functools import cache

import pytest

from ingle import ChatTemplate, Options
from ingle.chat.format import ChatFormat
from tests.chat.conversations import QUESTION, WEATHER, call, say
from tests.chat.samples import admits, parse, small_tokenizer, tool

# template: what ends a turn
TEMPLATES = {
    "IFM-K2-Horizon": "<|ifm|im_end|>",
    "Kimi-K3": "<|end_of_msg|>",
    "LFM2.5-8B-A1B": "<|im_end|>",
    "LFM2.5-VL": "<|im_end|>",
    "LFM3": "<|im_end|>",
    "MiniMax-M1": "<end_of_sentence>",
    "MiniMax-M2": "[e~[",
    "MiniMax-M3": "[e~[",
    "MiroThinker": "<|im_end|>",
    "NVIDIA-Nemotron-Nano-v2": "<SPECIAL_12>",
    "Spark2.5": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "<｜end▁of▁sentence｜>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "ibm-granite-granite-4.1": "<|end_of_text|>",
    "inclusionai-ling-3.0-flash": "<|role_end|>",
    "llama-cpp-deepseek-r1": "<｜end▁of▁sentence｜>",
    "llama-cpp-rwkv-world": "\n\n",
    "llm-jp-llm-jp-4.1-8b-thinking": "<|return|> <|call|>",
    "moonshotai-Kimi-K2": "<|im_end|>",
    "muse-glimmer": "<|eot|>",
    "muse-spark": "<|eot|>",
    "openbmb-MiniCPM5-1B": "<|im_end|>",
    "poolside-Laguna-S-2.1": "</assistant>",
    "poolside-Laguna-XS-2.1": "</assistant>",
    "poolside-Laguna-XS.2": "</assistant>",
    "tencent-Hy3": "<｜hy_eos:opensource｜>",
    "thinkingmachines-Inkling": "<|content_model_end_sampling|>",
    "thinkingmachines-Inkling-2-Small": "<|content_model_end_sampling|>",
    "unsloth-Apriel-1.5": "<|end|>",
    "upstage-Solar-Open-100B": "<|calls|>",
}
WORDS = {
    "tool_call": "deed", "think": "ponder", "invoke": "run", "param": "given", "arg_": "part_", "function": "job",
    "channel": "lane", "message": "body", "content": "stuff", "minimax": "acme", "atem": "zeta", "open|": "up|",
    "close": "down", "sep": "cut", "constrain": "bound", "mcp": "hub", "TOOLCALL": "DEED", "end": "fin",
}  # fmt: skip
MARKER = re.compile(r"\]<\]\w+\[>\[|</?[|｜]?[A-Za-z][\w:|｜▁]*>?")

TOOLS = [
    tool("edit", ["body"], body="string", zip="string", count="integer", on="boolean", deep="object", tags="array"),
    tool("ping"),
]
VALUES = {"zip": "00420", "body": "é🌵 it's a <b> & c\n  d", "count": 7, "on": False, "tags": ["x", 2]}
CALLS = [call("abc123XYZ", "edit", **VALUES, deep={"k": [1.5, {"t": "ü"}]}), call("def456UVW", "ping")]


def renamed(text):
    def rename(marker):
        return re.sub("|".join(map(re.escape, WORDS)), lambda word: WORDS[word[0]], marker[0])

    return MARKER.sub(rename, text).replace("ifm|think", "ifm|ponder")  # which K2 puts together from parts


@cache
def source_of(folder, name):
    return next(folder.glob(f"*templates/{name}.jinja")).read_text("utf-8")


class Model:
    """Writes what the template writes for a turn."""

    def __init__(self, source, ends, special):
        self.template, self.ends = ChatTemplate(source), ends
        turn = say("assistant", "Text", reasoning_content="Why", tool_calls=CALLS)
        markers = {
            marker for marker in MARKER.findall(self.template.render([QUESTION, turn], TOOLS)) if marker[-1] in ">["
        }
        self.tokenizer = small_tokenizer(False, markers=tuple(sorted(markers - {"<b>"} | {"<|return|>"})) * special)
        self.format = ChatFormat(self.tokenizer, source, None)

    def check(self, turn, template_args=None, **options):
        arguments = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"} | (template_args or {})
        prompt = self.template.render([QUESTION], TOOLS, **arguments).rpartition(QUESTION["content"])[2]
        whole = self.template.render([QUESTION, turn], TOOLS, False, **arguments).rpartition(QUESTION["content"])[2]
        reasoning, thought = self.template.traits.reasoning, turn.get("reasoning_content", "")
        opens = reasoning and prompt.rstrip().endswith(reasoning.open)
        header = prompt.rpartition(reasoning.open)[0] if opens else prompt
        output = whole.removeprefix(header if whole.startswith(header) else header.rstrip())
        if opens:
            output = output.lstrip().removeprefix(reasoning.open)
        if opens and reasoning.close not in output:  # its turns lack the block that its prompt opens
            output = thought + reasoning.close + output
        thought = thought if thought in output else ""
        output = re.split("|".join(map(re.escape, self.ends)), output)[0].rstrip("\n")

        prepared = self.format.prepare([QUESTION], Options(tools=TOOLS, template_args=arguments, **options))
        text, read_thought, calls = parse(prepared, output)
        expected = [
            (each["function"]["name"], each["function"]["arguments"], None) for each in turn.get("tool_calls", [])
        ]
        assert (text.strip(), read_thought) == (turn["content"], thought), output
        assert [(each.name, each.arguments, each.recovered_by) for each in calls] == expected, output
        assert admits(prepared.new_constraint, self.tokenizer, output), output
        return prepared, output


@pytest.mark.parametrize("variant", ["special", "plain", "renamed"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_reasoning_and_answers(shared_data, name, variant):
    change = renamed if variant == "renamed" else str
    model = Model(change(source_of(shared_data, name)), change(TEMPLATES[name]).split(" "), variant != "plain")
    for thought in ({"reasoning_content": "Why\nnot é"}, {}):
        for choice in ("auto", "required"):
            prepared, output = model.check(say("assistant", "", tool_calls=CALLS, **thought), tool_choice=choice)
            assert not admits(prepared.new_constraint, model.tokenizer, output.replace("7", "x"))
        model.check(say("assistant", "It is <mild>.", **thought))
        prepared, output = model.check(
            say("assistant", '{"n": 7}', **thought), schema={"properties": {"n": {"type": "integer"}}}
        )
        assert not admits(prepared.new_constraint, model.tokenizer, output.replace("7", "x"))


@pytest.mark.parametrize("arguments", [{"tool_call_format": "json"}, {"tool_call_format": "xml_typed"}])
def test_an_argument_of_the_template_may_choose_its_syntax(shared_data, arguments):
    model = Model(source_of(shared_data, "IFM-K2-Horizon"), ["<|ifm|im_end|>"], special=True)
    model.check(say("assistant", "", tool_calls=CALLS, reasoning_content="Why"), arguments)


def test_an_effort_may_have_markers_of_its_own(shared_data):
    template = ChatTemplate(source_of(shared_data, "IFM-K2-Horizon"))
    reply = template.parse("Why</ifm|think_fast>Yes", reasoning_effort="medium")
    assert (reply.reasoning, reply.text) == ("Why", "Yes")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_without_reasoning_loses_nothing(shared_data, name):
    turn = say("assistant", "", tool_calls=[call("abc123XYZ", city="Piece1")])
    history = [say("system", "Piece0"), QUESTION, turn, say("tool", "Piece2"), say("assistant", "Piece3"), QUESTION]
    prompt = ChatTemplate(source_of(shared_data, name)).render(history, [WEATHER])
    assert [piece for piece in ("Piece0", "Piece1", "Piece2", "Piece3", "Tells the") if piece not in prompt] == []


def test_translategemma_gets_the_fields_of_a_text_part(shared_data):
    part = {"type": "text", "source_lang_code": "de", "target_lang_code": "fr", "text": "Guten Tag"}
    prompt = ChatTemplate(source_of(shared_data, "google-translategemma-4b-it")).render([say("user", [part])])
    assert "German (de) to French (fr)" in prompt and "\n\n\nGuten Tag<end_of_turn>" in prompt


def test_gpt_oss_takes_a_turn_that_was_kept_with_its_channels(shared_data):
    template = ChatTemplate(source_of(shared_data, "openai-gpt-oss-120b"))
    raw = "<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    split = say("assistant", "Yes", reasoning_content="Why")
    for later in ([], [QUESTION]):
        prompts = [
            template.render([QUESTION, turn, *later], None, bool(later)) for turn in (say("assistant", raw), split)
        ]
        assert prompts[0] == prompts[1] and "Yes" in prompts[0]
