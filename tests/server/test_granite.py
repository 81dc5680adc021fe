"""A real tool-calling model, by its hub name, through Python, the command line and the server."""

import json
import subprocess

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

import ingle
from tests.parrot import INGLE

NAME = "ibm-granite/granite-4.0-350m"
QUESTION = [{"role": "user", "content": "What is the weather in Málaga?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather for a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]


class Capital(BaseModel):
    city: str


@pytest.fixture(scope="module")
def granite(granite_path):
    with ingle.load(NAME, threads=1, context_length=2048) as model:
        model.options = model.options.replace(temperature=0, max_tokens=100)
        yield model


def test_a_call_and_the_answer_from_its_result(granite):
    reply = granite.chat(QUESTION, tools=TOOLS)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", {"city": "Málaga"})]
    result = {"role": "tool", "content": '{"degrees": 17, "sky": "cloudy"}'}
    assert "17" in granite.chat([*QUESTION, reply.message, result], tools=TOOLS).text


def test_a_constrained_answer_comes_at_once(granite):
    reply = granite.chat("Capital of Norway?", schema=Capital)
    assert (reply.parsed, reply.reasoning) == (Capital(city="Oslo"), "")
    reply = granite.chat("Capital of Norway?", regex="Bergen|Oslo|Paris")
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("Oslo", "", "stop")


@pytest.mark.parametrize("city", ["Zürich", "東京", "São Paulo"])
def test_the_constraint_changes_no_token_of_a_valid_call(granite, city):
    question = f"What is the weather in {city}?"
    free = granite.complete(granite.template.render(question, TOOLS))
    reply = granite.chat(question, tools=TOOLS)
    assert reply.tool_calls and reply.token_ids == free.token_ids


def test_descriptions_reach_the_model(granite):
    class Facts(BaseModel):
        field_1: str = Field(description="The colour of the car")

    text = "Anna drives a green car to Bergen."
    assert "green" in granite.chat(text, schema=Facts).parsed.field_1.lower()
    assert granite.count_chat_tokens(text, schema=Facts, show_schema=False) == granite.count_chat_tokens(text)


def test_the_command_line(granite_path, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    command = [INGLE, "run", NAME, QUESTION[0]["content"], "--tools", tools, "--temperature", "0", "--threads", "1"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    assert json.loads(printed)["arguments"] == {"city": "Málaga"}


def test_the_server(serve, granite):
    url = serve({"granite": granite}).base_url
    with openai.OpenAI(base_url=str(url.join("/v1")), api_key="none", max_retries=0) as client:
        (call,) = (
            client.chat.completions.create(model="granite", messages=QUESTION, tools=TOOLS)
            .choices[0]
            .message.tool_calls
        )
        assert json.loads(call.function.arguments) == {"city": "Málaga"}
        question = [{"role": "user", "content": "Capital of Norway?"}]
        parsed = client.chat.completions.parse(model="granite", messages=question, response_format=Capital)
        assert parsed.choices[0].message.parsed == Capital(city="Oslo")
    with anthropic.Anthropic(base_url=str(url), api_key="none", max_retries=0) as client:
        tool = {"name": "get_weather", "description": WEATHER["description"], "input_schema": PARAMETERS}
        (block,) = client.messages.create(model="granite", messages=QUESTION, tools=[tool], max_tokens=100).content
        assert block.input == {"city": "Málaga"}
