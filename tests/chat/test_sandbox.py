import copy
from datetime import datetime

import pytest

from ingle import ChatTemplate, TemplateError

MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def render(source, **arguments):
    return ChatTemplate(source).render(MESSAGES, **arguments)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{{ {"z":"é<&\'","a":[1,2]} | tojson }}', '{"z": "é<&\'", "a": [1, 2]}'),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}", '{\n "a": 2,\n "b": 1\n}'),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "ab"),
        ("{% for m in messages[::-1] %}{{ m.content }}{{ loop.length }}{% break %}{% endfor %}", "b2"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{{ messages | map(attribute='role') | join(', ') ~ 1 }}", "user, assistant1"),
        ("{{ '%s=%03d' % ('n', 7) }} {{ '{:>3}'.format(2 ** 3) }} {{ '-' * 3 }}", "n=007   8 ---"),
        ("{% set n = namespace(items=1, b=2) %}{% set n.b = n.b + n.items %}{{ n.b }}{{ n.keys }}", "3"),
        ("\ufeffa\r\n{{ messages[0].missing is defined }}", "a\nFalse"),
    ],
)
def test_jinja_is_as_in_transformers(source, expected):
    assert render(source) == expected


def test_the_date_and_a_refusal():
    assert render("{{ strftime_now('%Y') }}") == str(datetime.now().year)
    with pytest.raises(TemplateError, match="no thanks"):
        render("{{ raise_exception('no thanks') }}")


def test_a_template_changes_only_its_own_copies():
    before, notes = copy.deepcopy(MESSAGES), ["x"]
    source = (
        "{% set _ = messages.append(1) %}{% set _ = notes.append(2) %}{% set m = messages[0] %}{% set m.role = 3 %}"
        "{{ messages | length }}{{ notes }}{{ messages[0].role }}"
    )
    assert render(source, notes=notes) == "3['x', 2]3"
    assert (before, ["x"]) == (MESSAGES, notes)


def test_a_broken_template_fails_when_used_and_says_where():
    template = ChatTemplate("ok\n{% if %}")
    with pytest.raises(TemplateError, match="line 2"):
        template.render("hi")


def doubling(step, start="'ab'", end=""):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(80) %}}{step}{{% endfor %}}{end}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__ }}",
        "{{ ''['__class__'] }}",
        "{{ messages | attr('__class__') }}",
        "{{ '{0.__class__}'.format(messages) }}",
        "{{ raise_exception.__globals__ }}",
        "{% include 'other' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for m in messages %}{% set _ = messages.append(m) %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10 ** 11) }}",
        "{{ 'a'.ljust(10 ** 11) }}",
        "{{ '%99999999999d' % 1 }}",
        "{{ '{:{}}'.format(1, 10 ** 11) }}",
        "{{ [1] | tojson(indent=10 ** 11) }}",
        "{{ ('a' * 10 ** 6).replace('a', 'b' * 10 ** 6) }}",
        "{{ range(99999) | join('a' * 10 ** 7) }}",
        "{{ [1] | slice(10 ** 11) | list }}",
        "{% for _ in range(99999) %}{{ 'a' * 10 ** 6 }}{% endfor %}",
        doubling("{% set n.v = n.v + n.v %}"),
        doubling("{% set n.v = n.v ~ n.v %}"),
        doubling("{% set n.v = [n.v, n.v] %}", end="{{ n.v }}"),
        doubling("{% set _ = n.v.extend(n.v) %}", start="['a' * 999]"),
        doubling("{% set n.v = n.v * n.v %}", start="3"),
        "{{ " + "(" * 5000 + ")" * 5000 + " }}",
        "x" * 300_000,
    ],
    ids=lambda source: source[-60:],
)
def test_a_runaway_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr("ingle.chat.sandbox.BASE_SECONDS", 0.05)
    with pytest.raises(TemplateError):
        render(source)
