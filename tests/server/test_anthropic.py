import anthropic
import pytest

from tests.parrot import call_text

TOOLS = [{"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}]
THINKING = {"type": "enabled", "budget_tokens": 100}


@pytest.fixture(params=["whole", "streamed"])
def create(request, anthropic_client):
    def create(messages, max_tokens=500, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        fields |= {"model": "parrot", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return anthropic_client.messages.create(**fields)
        with anthropic_client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def test_a_tool_loop_with_thinking(create, sent):
    history = [{"role": "user", "content": "<think>Hm.</think>Wait.\n" + call_text("weather", '{"city": "Zürich"}')}]
    first = create(history, tools=TOOLS, thinking=THINKING)
    thought, text, call = first.content
    assert (thought.thinking, text.text.strip(), call.input) == ("Hm.", "Wait.", {"city": "Zürich"})
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sun"}]}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}]
    second = create(history, tools=TOOLS, thinking=THINKING, system=system, metadata={"user_id": "u"})
    assert (second.content[0].text, second.stop_reason) == ("Sun", "end_turn")
    messages, options = sent[1]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool"]
    assert (messages[2]["reasoning_content"], messages[3]["tool_call_id"]) == ("Hm.", call.id)
    assert (options["thinking"], options["reasoning_budget"]) == (True, 100)


def test_stop_reasons(create):
    assert create("abcdef", max_tokens=2).stop_reason == "max_tokens"
    stopped = create("abcdef", stop_sequences=["cd"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "cd")


def test_a_named_tool_choice_forces_the_call(create):
    tools = [*TOOLS, {"name": "time", "input_schema": {"type": "object", "additionalProperties": False}}]
    choice = {"type": "tool", "name": "time", "disable_parallel_tool_use": True}
    assert [block.name for block in create("No.", tools=tools, tool_choice=choice).content] == ["time"]


def test_count_tokens_is_what_a_request_uses(create, anthropic_client):
    fields = {"messages": [{"role": "user", "content": "hi"}], "system": "Go.", "tools": TOOLS}
    usage = create(**fields).usage
    counted = anthropic_client.messages.count_tokens(model="parrot", **fields).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("last", "named"),
    [
        ({"role": "assistant", "content": "Sure"}, "prefill"),
        ({"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": ""}}]}, "image"),
    ],
)
def test_refusals_have_anthropics_shape(create, last, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        create([{"role": "user", "content": "hi"}, last])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_models_are_listed(anthropic_client):
    assert [model.id for model in anthropic_client.models.list()] == ["parrot"]
