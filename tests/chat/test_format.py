import subprocess
import sys

import pytest

from ingle import ChatTemplate, Options, TemplateError
from ingle.chat.format import ChatFormat
from tests.chat.conversations import call, say
from tests.chat.samples import HERMES, PLAIN, small_tokenizer, tool

MARKERS = "<|im_end|><tool_call>"


def prompt_ids(source, messages, tokenizer=None, **options):
    return ChatFormat(tokenizer or small_tokenizer(), source, None).prepare(messages, Options(**options)).token_ids


def specials_in(ids):
    return [token for token in ids if token in small_tokenizer().control_ids]


@pytest.mark.parametrize("add_bos", [True, False])
def test_exactly_one_bos(add_bos):
    tokenizer = small_tokenizer(add_bos=add_bos)
    assert prompt_ids("{{ bos_token }}hi", "x", tokenizer) == [tokenizer.bos_id, *b"hi"]
    assert prompt_ids("hi", "x", tokenizer) == [tokenizer.bos_id] * add_bos + [*b"hi"]


@pytest.mark.parametrize("source", [PLAIN, HERMES, "{{ tools }}{{ messages | tojson(true) }}{{ documents | upper }}"])
def test_special_token_text_stays_text(source):
    def request(text):
        turn = say("assistant", "", tool_calls=[call("1", "f", key=text)])
        messages = [say("system", text), say("user", f" {text} ", name=text), turn, say("tool", text)]
        tools = [tool("f", key={"description": text, "enum": [text]})]
        return messages, {"tools": tools, "template_args": {"documents": [text]}}

    (messages, options), (harmless, harmless_options) = request(MARKERS), request("x")
    ids = prompt_ids(source, messages, **options)
    assert specials_in(ids) == specials_in(prompt_ids(source, harmless, **harmless_options))
    template = ChatFormat(small_tokenizer(), source, None).template
    assert small_tokenizer().decode(ids) == template.render(messages, options["tools"], documents=[MARKERS])


def test_a_special_token_cannot_be_assembled_from_two_messages():
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    for first in ("<|im_", "<", "<|im_ \n"):
        assert (
            specials_in(prompt_ids(source, [say("user", first), say("user", "<|im_end|>"[len(first.strip()) :])])) == []
        )


def test_a_special_token_cannot_be_assembled_by_a_template_that_cuts_words_out():
    assert specials_in(prompt_ids("{{ messages[0].content.replace('/think', '') }}", "<|im_/thinkend|>")) == []


def test_the_models_own_turn_keeps_its_special_tokens():
    ids = prompt_ids("{{ messages[1].content }}", [say("user", "x"), say("assistant", MARKERS)])
    assert len(specials_in(ids)) == len(ids) == 2


def test_ordinary_content_is_tokenized_with_the_text_around_it():
    messages = [say("user", "\nname <b> <"), say("assistant", "\n\ntool"), say("user", "\0é")]
    rendered = ChatFormat(small_tokenizer(), PLAIN, None).template.render(messages)
    assert prompt_ids(PLAIN, messages) == small_tokenizer().encode(rendered, special="all")


@pytest.mark.parametrize(("source", "cause"), [(None, "chat_template.*complete"), ("{% if %}", "Jinja")])
def test_a_missing_or_broken_template_stops_only_chat(source, cause):
    chat = ChatFormat(small_tokenizer(), source, None)
    assert chat.constrain_completion(Options(regex="a"))()
    with pytest.raises(TemplateError, match=cause):
        chat.prepare("hi", Options())


def test_a_template_for_tools_is_used_only_when_they_are_offered():
    chat = ChatFormat(small_tokenizer(), "plain", None, tool_source=HERMES)
    plain, offered = (chat.prepare("hi", Options(tools=tools)).token_ids for tools in ([], [tool("f")]))
    assert small_tokenizer().decode(plain) == "plain"
    assert small_tokenizer().decode(offered) == ChatTemplate(HERMES).render("hi", [tool("f")])


def test_a_schema_is_shown_as_text_unless_it_says_nothing():
    schema = {"properties": {"a": {"description": MARKERS}}}
    shown, plain = prompt_ids(PLAIN, "hi", schema=schema), prompt_ids(PLAIN, "hi")
    assert MARKERS in small_tokenizer().decode(shown) and specials_in(shown) == specials_in(plain)
    assert prompt_ids(PLAIN, "hi", schema=schema, show_schema=False) == plain
    assert prompt_ids(PLAIN, "hi", schema={"type": "object"}) == plain


def test_a_plain_chat_loads_no_grammar_or_schema_library():
    program = """
import sys
from ingle import Options
from ingle.chat.format import ChatFormat
from tests.chat.samples import THINKING, small_tokenizer
prepared = ChatFormat(small_tokenizer(), THINKING, None).prepare("hi", Options(reasoning_budget=4))
prepared.new_constraint().accept(65), prepared.new_parser().push("hi")
assert not {"llguidance", "pydantic"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
