"""A real agent framework, changed only in its base URL."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import ingle
from tests.parrot import call_text


def provider(http):
    return OpenAIProvider(base_url=str(http.base_url.join("/v1")), api_key="none")


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
def test_a_tool_loop(http, api):
    agent = Agent(api("parrot", provider=provider(http)), instructions="Use the tools.")

    @agent.tool_plain
    def add(a: int, b: int) -> str:
        """Adds two numbers."""
        return f"The sum is {a + b}."

    assert agent.run_sync(call_text("add", '{"a": 2, "b": 40}')).output == "The sum is 42."


def test_a_tool_loop_with_a_real_model(serve, smollm_path):
    http = serve({"smol": ingle.Model(smollm_path, threads=1)})
    asked = []

    def settings(context):  # a model this small must be told when to call and when to answer
        return {"temperature": 0, "max_tokens": 48, "extra_body": {"tool_choice": "none" if asked else "required"}}

    agent = Agent(OpenAIChatModel("smol", provider=provider(http)), model_settings=settings)

    @agent.tool_plain
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is sunny."

    result = agent.run_sync("What is the weather in Paris?", model_settings={"parallel_tool_calls": False})
    assert asked == ["Paris"]
    kinds = [part.part_kind for message in result.all_messages() for part in message.parts]
    assert kinds == ["user-prompt", "tool-call", "tool-return", "text"]
