"""Against the templates of published models."""

import copy
import json
from functools import cache
from pathlib import Path

import pytest

from ingle import ChatTemplate
from ingle.chat.tools import Offer, read_tools
from tests.chat.conversations import CASES, FIXED, WEATHER, call, digest, say, texts_of
from tests.chat.samples import read, tool

DIGESTS = json.loads((Path(__file__).parent / "transformers_digests.json").read_text())
# Here transformers leaves the reasoning out, and ingle passes it in the form that the template takes.
ADAPTED = {("mistralai-Ministral-3-14B-Reasoning-2512", "reasoned")}

# template: its dialect, and the token that ends a turn of calls
DIALECTS = {
    "Apertus-8B-Instruct": ("learned", "<|assistant_end|>"),
    "Apriel-1.6-15b-Thinker-fixed": ("learned", "<|end|>"),
    "ByteDance-Seed-OSS": ("seed-oss", "<seed:eos>"),
    "Cohere2MoE": ("learned", "<|END_OF_TURN_TOKEN|>"),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("learned", "<|END_OF_TURN_TOKEN|>"),
    "GLM-4.6": ("glm4.6", "<|observation|>"),
    "GLM-5.2": ("glm5", "<|observation|>"),
    "GigaChat3.1-10B-A1.8B": ("learned", "<|message_sep|>"),
    "HuggingFaceTB-SmolLM3-3B": ("hermes", "<|im_end|>"),
    "Kimi-K2-Instruct": ("kimi-k2", "<|im_end|>"),
    "LFM2-8B-A1B": ("lfm2", "<|im_end|>"),
    "LFM2.5-Instruct": ("lfm2", "<|im_end|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-small", "<EOS>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3-coder", "<|im_end|>"),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("hermes", "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_end|>"),
    "Qwen3-Coder": ("qwen3-coder", "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3-coder", "<|im_end|>"),
    "Reka-Edge": ("hermes", "<sep>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-r1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-r1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V4": ("deepseek-v4", "<｜end▁of▁sentence｜>"),
    "fireworks-ai-llama-3-firefunction-v2": ("learned", "<|eot_id|>"),
    "google-gemma-2-2b-it": ("hermes", "<end_of_turn>"),
    "google-gemma-4-31B-it": ("gemma4", "<|tool_response>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "<|end_of_text|>"),
    "meetkai-functionary-medium-v3.1": ("learned", "<|eom_id|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", "<|eot_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", "<|eot_id|>"),
    "microsoft-Phi-3.5-mini-instruct": ("hermes", "<|end|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("ministral", "<EOS>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral-nemo", "<EOS>"),
    "openai-gpt-oss-120b": ("harmony", "<|call|>"),
}


@cache
def load(path):
    return ChatTemplate(path.read_text("utf-8"), "<BOS>", "<EOS>")


@pytest.fixture
def template(shared_data, name):
    return load(shared_data / "templates" / f"{name}.jinja")


@pytest.mark.parametrize("name", DIGESTS)
def test_renders_as_transformers_does_or_else_loses_nothing(name, template):
    for case, (messages, arguments) in CASES.items():
        if case in DIGESTS[name] and (name, case) not in ADAPTED:
            assert digest(template.render(messages, **arguments, **FIXED)) == DIGESTS[name][case], case
        prompt = template.render(messages, **arguments)
        assert [text for text in texts_of(messages, arguments.get("tools", ())) if text not in prompt] == [], case


@pytest.mark.parametrize("name", DIGESTS)
def test_an_untidy_agent_history_loses_nothing(template):
    flat = {"id": "toolu_01-A", "name": "get_weather", "arguments": '{"city": "Piece4"}'}
    history = [
        say("developer", "Piece0"),
        say("system", "Piece1"),
        {"content": [{"type": "text", "text": "Piece2"}]},
        say("user", "Piece3"),
        say("assistant", None, tool_calls=[flat, call("call_" + "x" * 40, city="Piece5")], reasoning_content="Hm"),
        say("tool", "Piece6", tool_call_id="call_" + "x" * 40),
        say("tool", {"degrees": "Piece7"}, tool_name="get_weather"),
        say("user", "Piece8"),
        say("assistant", "Piece9", tool_calls=[], reasoning="Hm"),
        say("system", "PieceA"),
        say("user", "PieceB"),
        say("assistant", "Looking", tool_calls=[call(None, city="PieceC")], thinking="Hm"),
        say("tool", "PieceD"),
    ]
    union = {"anyOf": [{"const": "x"}, {"type": "object", "properties": {"deep": {"type": ["integer", "null"]}}}]}
    tools = [WEATHER["function"], {"name": "PieceE"}, tool("PieceF", union=union)]
    before = copy.deepcopy((history, tools))
    prompt = template.render(history, tools)
    assert [piece for piece in "0123456789ABCDEF" if f"Piece{piece}" not in prompt] == []
    assert (history, tools) == before


@pytest.mark.parametrize("name", DIGESTS)
def test_a_result_whose_call_was_trimmed_away_is_kept(template):
    assert "Piece" in template.render([say("user", "Hi"), say("assistant", "Hm"), say("tool", "Piece")], [WEATHER])


@pytest.mark.parametrize("name", DIGESTS)
def test_a_history_that_ends_on_the_assistant_keeps_its_system_message(template):
    assert "Piece" in template.render([say("system", "Piece"), say("user", "Hi"), say("assistant", "Hm")])


@pytest.mark.parametrize("name", DIALECTS)
def test_a_rendered_turn_parses_back(name, template):
    dialect, end = DIALECTS[name]
    assert template.dialect == dialect
    tools = [tool("edit", body="string", zip="string", count="integer", on="boolean", deep="object"), tool("ping")]
    body = "é🌵 \"q\" 's' \\n\n  indented }]\n</tool_call> <tool_call> </parameter> [TOOL_CALLS] <|message|> ```"
    values = {"body": body, "zip": "00420", "count": 7, "on": False, "deep": {"k": [1.5, None, {"s": "ü\n"}]}}
    calls = [call("abc123XYZ", "edit", **values), call("def456UVW", "ping")]
    calls = calls[: 1 if template.traits.arguments and not template.traits.parallel else 2]
    question, turn = say("user", "Question"), say("assistant", "", tool_calls=calls, reasoning_content="Why\nnot é")

    prompt = template.render([question], tools, enable_thinking=True)
    whole = template.render([question, turn], tools, False, enable_thinking=True)
    header = prompt.rpartition("Question")[2]
    if reasoning := template.traits.reasoning:  # some turns lack the reasoning block that the prompt opens
        header = header.partition(reasoning.open)[0]
    output = whole.rpartition("Question")[2].removeprefix(header.rstrip()).partition(end)[0]

    in_prompt = "Why" in whole and reasoning.open not in output
    syntax = template.syntax_after(prompt if in_prompt else header, Offer(read_tools(tools)))
    expected = [(each["function"]["name"], each["function"]["arguments"], None) for each in calls]
    assert read(syntax, output) == ("", "Why\nnot é" if "Why" in whole else "", expected)
    if "Why" in whole and whole.startswith(prompt):
        reply = template.parse(whole.removeprefix(prompt).partition(end)[0], tools, enable_thinking=True)
        assert (reply.text, reply.reasoning, reply.tool_calls[0].arguments) == ("", "Why\nnot é", values)


@pytest.mark.parametrize(
    ("name", "end"), [("meetkai-functionary-medium-v3.2", "<|eot_id|>"), ("GigaChat3-10B-A1.8B", "<|message_sep|>\n\n")]
)
@pytest.mark.parametrize("text", ["", "Let me see."])
def test_a_turn_of_several_messages_parses_back(template, end, text):
    question, turn = say("user", "Question"), say("assistant", text, tool_calls=[call("a", city="Oslo")])
    prompt, whole = template.render([question], [WEATHER]), template.render([question, turn], [WEATHER], False)
    syntax = template.syntax_after(prompt, Offer(read_tools([WEATHER])))
    output = whole.removeprefix(prompt).removesuffix(end)
    assert read(syntax, output) == (text, "", [("get_weather", {"city": "Oslo"}, None)])
