"""Reading and adapting histories, and detecting dialects, with templates of our own."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import Field

from ingle import ChatTemplate, InvalidRequestError, TemplateError
from tests.chat.conversations import QUESTION, WEATHER, call, say
from tests.chat.samples import HERMES, INVENTED, PLAIN, THINKING, calling_template, tool

ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('order') }}"
    "{% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
SYSTEM_FIRST = (
    "{% for m in messages if m.role != 'system' or m == messages[0] %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
FIRST_CALL_ONLY = (
    "{% for m in messages %}[{{ m.role }}:{{ m.content }}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    "{{ raise_exception('id') if c.id | length != 9 }}{{ c.id }}{{ c.function.arguments | tojson }}{% endif %}"
    "{{ m.tool_call_id }}]{% endfor %}"
)


def test_every_spelling_of_a_history_gives_one_prompt():
    def prompt(content, written_call, written_tool):
        history = [QUESTION, say("assistant", content, tool_calls=[written_call]), say("tool", "ok", tool_call_id="1")]
        return ChatTemplate(HERMES).render(history, [written_tool])

    function = WEATHER["function"]
    anthropic = {
        "name": function["name"],
        "description": function["description"],
        "input_schema": function["parameters"],
    }
    expected = prompt("", call("1", k=1), WEATHER)
    assert '<tool_call>\n{"name": "get_weather", "arguments": {"k": 1}}\n</tool_call>' in expected
    assert prompt(None, {"id": "1", "name": "get_weather", "arguments": '{"k":1}'}, function) == expected
    assert prompt([], {"function": {"name": "get_weather", "arguments": '{"k":1}'}}, anthropic) == expected


def test_no_role_is_a_user_and_text_parts_are_joined():
    message = {"content": [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]}
    assert ChatTemplate("chatml").render([message]) == "<|im_start|>user\na b<|im_end|>\n<|im_start|>assistant\n"


def test_a_tool_schema_reaches_the_template_unchanged():
    given = tool("f", x={"anyOf": [{"const": 1}, {"properties": {"y": {"format": "path", "default": None}}}]})
    assert json.dumps([given]) in ChatTemplate(HERMES).render("hi", [given])


def test_system_messages_are_folded_in_where_they_would_be_refused_or_lost():
    history = [say("developer", "A"), say("system", "B"), say("user", "C"), say("assistant", "D"), say("system", "E")]
    history.append(say("user", "F"))
    assert ChatTemplate(ALTERNATING).render(history) == "[user:A\n\nB\n\nC][assistant:D][user:E\n\nF]"
    assert ChatTemplate(SYSTEM_FIRST).render(history) == "[system:A\n\nB][user:C][assistant:D][user:E][user:F]"


def test_calls_are_split_across_turns_and_foreign_ids_shortened():
    turn = say("assistant", "", tool_calls=[call("abcdefghi", k=1), call("toolu_long-id", k=2)])
    results = [say("tool", "two", tool_call_id="toolu_long-id"), say("tool", "one", tool_call_id="abcdefghi")]
    prompt = ChatTemplate(FIRST_CALL_ONLY).render([say("user", "Q"), turn, *results])
    short = prompt[-10:-1]
    assert (
        prompt
        == f'[user:Q][assistant:abcdefghi{{"k": 1}}][tool:oneabcdefghi][assistant:{short}{{"k": 2}}][tool:two{short}]'
    )


@pytest.mark.parametrize("source", [ALTERNATING, "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"])
def test_a_template_without_tool_support_gets_a_generic_prompt_and_dialect(source):
    template = ChatTemplate(source)
    prompt = template.render(
        [QUESTION, say("assistant", None, tool_calls=[call("1", k=1)]), say("tool", "R")], [WEATHER]
    )
    written = '<tool_call>\n{"name": "get_weather", "arguments": {"k": 1}}\n</tool_call>'
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in prompt
    assert prompt.endswith(f"[assistant:{written}][user:<tool_response>\nR\n</tool_response>]")
    assert template.parse(written, [WEATHER]).tool_calls[0].arguments == {"k": 1}


def test_a_broken_call_can_be_sent_back_as_history():
    template, cut = ChatTemplate(HERMES), '<tool_call>{"name":"get_weather","arguments":{"city":"hal'
    assert cut in template.render([QUESTION, template.parse(cut, [WEATHER]).message, QUESTION], [WEATHER])
    broken = say("assistant", "", tool_calls=[{"name": "get_weather", "arguments": "{hal"}])
    assert '{"raw_arguments": "{hal"}' in template.render([QUESTION, broken], [WEATHER])


def test_parsing_starts_where_the_prompt_ends():
    template = ChatTemplate(THINKING)
    reply = template.parse("Hm\n</think>\n\nYes")
    assert (reply.reasoning, reply.text) == ("Hm", "Yes")
    assert template.parse("Yes", enable_thinking=False).text == "Yes"


TAGGED = (
    "<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>"
)


@pytest.mark.parametrize(
    ("source", "dialect"),
    [
        (HERMES, "hermes"),
        (calling_template(f"<tool_call>\n{TAGGED}\n</tool_call>"), "qwen3-coder"),
        (calling_template("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"), "ministral"),
        (calling_template("<act>{{ c | tojson }}</act>"), "learned"),
        (calling_template("{{ {'do': c.name, 'with': c.arguments} | tojson }}", "<|acts|>[", ", ", "]"), "learned"),
        (calling_template("<run>{{ c.name }}<with>{{ c.arguments | tojson }}</run>"), "learned"),
        (calling_template(f"<my_call>\n{TAGGED}\n</my_call>"), "learned"),
    ],
)
def test_the_dialect_comes_from_what_the_template_writes(source, dialect):
    template = ChatTemplate(source)
    turn = say("assistant", "Well.", tool_calls=[call("1", city="Bern", days=2), call("2", city="Oslo")])
    whole = template.render([QUESTION, turn], [WEATHER], add_generation_prompt=False)
    reply = template.parse(whole.rpartition("assistant\n")[2].removesuffix("<|im_end|>\n"), [WEATHER])
    assert (template.dialect, reply.text) == (dialect, "Well.")
    assert [each.arguments for each in reply.tool_calls] == [{"city": "Bern", "days": 2}, {"city": "Oslo"}]


def test_calls_that_cannot_be_read_back_are_an_error_only_when_tools_are_offered():
    source = calling_template("<act>{{ c.name }}{% for v in c.arguments.values() %} {{ v }}{% endfor %}</act>")
    with pytest.raises(TemplateError, match=r"cannot be read: '<act>probe0 Value0 Other0</act>'.*dialect="):
        ChatTemplate(source).render("hi", [WEATHER])
    assert "hi" in ChatTemplate(source).render("hi")
    assert "get_weather" in ChatTemplate(source, dialect="hermes").render("hi", [WEATHER])


def test_entities_in_a_value_are_read_if_the_template_writes_them():
    template = ChatTemplate(calling_template("<act>" + TAGGED.replace("{{ v }}", "{{ v | e }}") + "</act>"))
    turn = say("assistant", "", tool_calls=[call("1", city="a <b> & 'c'")])
    output = template.render([QUESTION, turn], [WEATHER], False).rpartition("assistant\n")[2]
    assert "&lt;b" in output
    assert template.parse(output, [WEATHER]).tool_calls[0].arguments == {"city": "a <b> & 'c'"}


def test_a_template_that_demands_reasoning_gets_an_empty_one():
    demand = "{{ raise_exception('no') if m.role == 'assistant' and m.reasoning_content is not defined }}"
    template = ChatTemplate(HERMES.replace("{{ m.content }}", demand + "{{ m.content }}"))
    assert "Yes" in template.render([QUESTION, say("assistant", "Yes"), QUESTION]) and template.traits.arguments


def test_the_fields_of_a_text_part_reach_a_template_that_reads_them():
    template = ChatTemplate("{% for m in messages %}{{ m.content[0].to }}:{{ m.content[0].text }}{% endfor %}")
    part = {"type": "text", "text": "Hallo", "to": "fr", "unread": 1}
    assert template.render([say("user", [part])]) == "fr:Hallo"
    assert ChatTemplate(PLAIN).render([say("user", [part])]) == ChatTemplate(PLAIN).render("Hallo")
    with pytest.raises(InvalidRequestError, match="differ"):
        template.render([say("user", [part, part | {"to": "it"}])])


def test_a_macro_sees_the_variable_of_the_loop_that_calls_it():
    source = "{% macro show() %}[{{ m.content }}]{% endmacro %}{% for m in messages %}{{ show() }}{% endfor %}"
    assert ChatTemplate(source).render([say("user", "a"), say("assistant", "b")]) == "[a][b]"


def test_a_turn_that_was_kept_with_its_headers_is_split():
    template, raw = ChatTemplate(INVENTED["channels"]), "<|idea|>Why<|eom|><|bot|><|say|>Yes<|eom|>"
    expected = template.render([QUESTION, say("assistant", "Yes", reasoning_content="Why")])
    assert template.render([QUESTION, say("assistant", raw)]) == expected


def test_unseen_reasoning_markers_are_learned():
    source = PLAIN.replace("{{ m.content }}", "{{ '<muse>' + m.thinking + '</muse>' if m.thinking }}{{ m.content }}")
    reply = ChatTemplate(source).parse("<muse>Hm</muse>Yes")
    assert (reply.reasoning, reply.text) == ("Hm", "Yes")


def test_the_vocabulary_or_the_caller_settles_the_dialect_of_a_silent_template():
    assert ChatTemplate(PLAIN, special_tokens={"<|tool_call_start|>", "<|tool_call_end|>"}).dialect == "lfm2"
    assert ChatTemplate(PLAIN, dialect="gemma4").dialect == "gemma4"
    with pytest.raises(InvalidRequestError, match="hermes"):
        ChatTemplate(PLAIN, dialect="klingon")


def test_a_typed_function_is_a_tool():
    def search(title: str, kind: Literal["a", "b"] = "a", limit: Annotated[int, Field(ge=1)] = 5):
        """Finds books.

        Args:
            title: Words to look for.
        """

    (listed,) = json.loads(ChatTemplate(HERMES).render("hi", [search]).split("\n")[1].removesuffix("<|im_end|>"))
    assert listed["function"] == {
        "name": "search",
        "description": "Finds books.",
        "parameters": {
            "type": "object",
            "additionalProperties": False,
            "required": ["title"],
            "properties": {
                "title": {"type": "string", "description": "Words to look for."},
                "kind": {"type": "string", "enum": ["a", "b"], "default": "a"},
                "limit": {"type": "integer", "minimum": 1, "default": 5},
            },
        },
    }


def circular():
    schema = {}
    schema["properties"] = schema
    return schema


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([say("user", [{"type": "image_url", "image_url": {"url": "x"}}])], None, "image_url"),
        ([say("narrator", "x")], None, "role"),
        ([{"role": "user", "text": "x"}], None, "no content"),
        ([say("user", 7)], None, "content"),
        ([say("user", object())], None, "not JSON"),
        ([say("assistant", "", tool_calls=[{"arguments": {}}])], None, "name"),
        (["hi"], None, "dict"),
        (say("user", "x"), None, "list"),
        ([], None, "1 to"),
        ([QUESTION] * 20_001, None, "20000"),
        ("hi", [WEATHER, WEATHER], "two tools"),
        ("hi", [{"name": 'a"b'}], "name"),
        ("hi", [{"type": "web_search"}], "web_search"),
        ("hi", [{"name": "f", "parameters": {"type": "string"}}], "object"),
        ("hi", [{"name": "f", "parameters": circular()}], "nested"),
        ("hi", [WEATHER] * 1025, "1024"),
        ("hi", [lambda *values: None], "keywords"),
    ],
)
def test_bad_input_is_refused_by_name(messages, tools, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ChatTemplate(HERMES).render(messages, tools)
