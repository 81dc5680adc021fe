"""The whole path, with a model far too small to follow a format unaided."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, Field

import ingle
from tests.chat.samples import HERMES, PLAIN, THINKING


class City(BaseModel):
    name: str = Field(max_length=12)
    climate: Literal["dry", "mild"]
    rank: int = Field(ge=1, le=99)


TOOL = {"name": "add_city", "description": "Records a city.", "parameters": City.model_json_schema()}
HOT = {"temperature": 1, "seed": 0, "n": 6, "max_tokens": 150}


@pytest.fixture(scope="module")
def model(smollm_path):
    with ingle.load(smollm_path, threads=1) as loaded:
        yield loaded


def test_replies_fit_the_schema(model):
    for choice in model.chat("Describe Paris.", schema=City, **HOT).choices:
        jsonschema.validate(json.loads(choice.text), TOOL["parameters"])
        assert (choice.finish_reason, choice.parsed) == ("stop", City(**json.loads(choice.text)))


def test_required_calls_fit_the_tool(model):
    reply = model.chat("Record Paris.", tools=[TOOL], tool_choice="required", parallel_tool_calls=False, **HOT)
    for choice in reply.choices:
        (call,) = choice.tool_calls
        jsonschema.validate(call.arguments, TOOL["parameters"])
        assert (choice.finish_reason, choice.text, call.name) == ("tool_calls", "", "add_city")
    assert ChatCompletion.model_validate(reply.to_openai()).choices[0].message.tool_calls


def test_a_call_cut_off_is_text_and_can_be_sent_back(model):
    question = {"role": "user", "content": "Record Paris."}
    reply = model.chat([question], tools=[TOOL], tool_choice="required", max_tokens=12)
    assert (reply.finish_reason, reply.tool_calls) == ("length", [])
    assert reply.text.startswith("<tool_call>")
    assert model.chat([question, reply.message, question], tools=[TOOL], max_tokens=1).token_ids


@pytest.mark.parametrize("dialect", ["qwen3-coder", "gemma4", "lfm2", "llama3"])
def test_other_dialects_over_a_real_vocabulary(smollm_path, dialect):
    note = {"type": "string", "minLength": 1, "maxLength": 40, "pattern": r"\S"}
    tool = {
        "name": "note",
        "parameters": {"properties": {"text": note, "done": {"type": "boolean"}}, "required": ["text"]},
    }
    with ingle.load(smollm_path, threads=1, dialect=dialect) as model:
        reply = model.chat("Note that it rains.", tools=[tool], tool_choice="note", **HOT | {"n": 2})
    for choice in reply.choices:
        jsonschema.validate(choice.tool_calls[0].arguments, tool["parameters"])


def test_a_reply_that_was_valid_anyway_is_the_same_for_the_same_seed(model):
    free = model.chat("Name a river.", **HOT | {"max_tokens": 20})
    held = model.chat("Name a river.", regex="(?s:.*)", **HOT | {"max_tokens": 20})
    assert [choice.token_ids for choice in held.choices] == [choice.token_ids for choice in free.choices]


def test_a_regex_constrains_a_completion(model):
    assert model.complete("The capital of France is", regex=" (London|Paris)", temperature=0).text == " Paris"


def test_reasoning_within_a_budget_then_the_schema(smollm_path):
    with ingle.load(smollm_path, threads=1, chat_template=THINKING) as model:
        ask = partial(model.chat, "Describe Paris.", schema=City, temperature=0)
        thoughtful, direct = ask(thinking=True, reasoning_budget=8), ask(thinking=False)
        assert 0 < model.count_tokens(thoughtful.reasoning) <= 8
    assert not direct.reasoning
    assert isinstance(thoughtful.parsed, City) and isinstance(direct.parsed, City)


def test_the_example_runs_a_tool_loop(smollm_path, capsys, monkeypatch):
    monkeypatch.setattr(ingle, "load", partial(ingle.load, threads=1))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tool_loop.py"))["main"](str(smollm_path))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.endswith("-> It is 7 degrees Celsius in Oslo.")
    assert last == "Answer(city='Oslo', degrees_celsius=7)"


def test_a_files_template_for_tools_is_used_unless_the_caller_gives_one(smollm_path, tmp_path):
    path = tmp_path / "two-templates.gguf"
    templates = json.dumps([{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": HERMES}])
    script = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", smollm_path, path, "--chat-template", templates]
    subprocess.run([*script, "--force"], check=True, capture_output=True)
    for config, with_tools in (({}, HERMES), ({"chat_template": PLAIN}, PLAIN)):
        with ingle.load(path, threads=1, **config) as model:
            for tools, source in (([], PLAIN), ([TOOL], with_tools)):
                expected = model.tokenizer.encode(ingle.ChatTemplate(source).render("hi", tools), special="all")
                assert model.chat("hi", tools=tools, max_tokens=1).usage.prompt_tokens == len(expected)
