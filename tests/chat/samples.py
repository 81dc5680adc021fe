"""Small templates, tools and a tokenizer of our own, and ways to run a parser or a constraint over text."""

import re
from functools import cache

import numpy as np

from ingle.chat.dialects import DIALECTS, REASONINGS, atoms, is_marker
from ingle.chat.parser import ReplyParser
from ingle.gguf.metadata import Metadata
from ingle.text.tokenizer import Tokenizer

BY_NAME = {dialect.name: dialect for dialect in DIALECTS}

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = PLAIN + "{% if add_generation_prompt %}<think>\n{{ '</think>\n\n' if enable_thinking is false }}{% endif %}"
MAY_THINK = "{# the model may write <think></think> #}" + PLAIN


def calling_template(call, opening="", separator="", closing=""):
    """A template that lists tools and writes each call `c` as `call`."""
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{opening}{{% for t in m.tool_calls %}}{{% set c = t.function %}}{call}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{closing}{{% endif %}}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


HERMES = calling_template("<tool_call>\n{{ c | tojson }}\n</tool_call>", separator="{{ '\n' }}")


def _each_argument(pattern):
    return f"{{% for k, v in c.arguments.items() %}}{pattern}{{% endfor %}}"


def _messages(thought, text, call, start, end):
    """A template in which a turn is a series of messages."""
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% else %}"
        f"{{% if m.reasoning_content %}}{start}{thought}{{{{ m.reasoning_content }}}}{end}{{% endif %}}"
        f"{{% if m.content %}}{start}{text}{{{{ m.content }}}}{end}{{% endif %}}"
        f"{{% for t in m.tool_calls or [] %}}{{% set c = t.function %}}{start}{call}{end}{{% endfor %}}"
        f"<|im_end|>{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{start}{{% endif %}}"
    )


_VALUE = "{{ v if v is string else v | tojson }}"
_INVOKE = '<run tool="{{ c.name }}">' + _each_argument('<set key="{{ k }}">' + _VALUE + "</set>") + "</run>"
_NESTED = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ xml(x) }}</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}<li>{{ xml(x) }}</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Syntaxes that no dialect of the table has.
INVENTED = {
    "invoke": calling_template(_INVOKE, "<acts>", "{{ '\\n' }}", "</acts>"),
    "typed": calling_template(
        "<|do|>{{ c.name }}#{{ loop.index }}<|with|>"
        + _each_argument('<|arg|>of "{{ k }}" as "{{ "text" if v is string else "json" }}"<|is|>' + _VALUE + "<|eoa|>")
        + "<|done|>"
    ),
    "cdata": calling_template(
        _INVOKE.replace(
            _VALUE, "{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>{% else %}" + _VALUE + "{% endif %}"
        )
    ),
    "nested": _NESTED + calling_template("<act><do>{{ c.name }}</do>{{ xml(c.arguments) }}</act>"),
    "addressed": _messages(
        " for=me<|body|>", " for=you<|body|>", " for={{ c.name }}<|body|>" + _INVOKE, "<|new|>bot", "<|eom|>"
    ),
    "channels": _messages("<|idea|>", "<|say|>", "{{ c.name }}<|act|>{{ c | tojson }}", "<|bot|>", "<|eom|>"),
}


def tool(name, /, required=(), **properties):
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def fold(syntax, pieces, truncated=False):
    """(text, reasoning, [(name, arguments, recovered_by)])"""
    parser = ReplyParser(syntax)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish(truncated)
    calls = [event.tool_call for event in events if event.kind == "tool_call"]
    assert len({call.id for call in calls}) == len(calls)
    text, reasoning = ("".join(event.text for event in events if event.kind == kind) for kind in ("text", "reasoning"))
    return text, reasoning, [(call.name, call.arguments, call.recovered_by) for call in calls]


def read(syntax, output, truncated=False):
    """As `fold`, having checked that no split changes the result.

    Fed one character at a time, the parser is made to pause at every point. Two-way splits add longer pieces.
    """
    whole = fold(syntax, [output], truncated)
    assert fold(syntax, output, truncated) == whole
    for point in range(1, len(output), 1 if len(output) < 250 else 37):
        assert fold(syntax, [output[:point], output[point:]], truncated) == whole
    return whole


@cache
def small_tokenizer(special_markers=True, add_bos=False, markers=()):
    """Bytes, and words that straddle the ends of markers. With `special_markers`, each marker is a control token."""
    words = [">\n", ">x", ">{", '>\n{"', "><", "]x", '":', '": "', '":x', '"}', '",', "name", "tool", "_call", "\n\n"]
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
    special = ["<|im_end|>", "<|im_start|>", "<s>"]
    special += [marker for marker in markers if marker not in special]
    if special_markers:
        literals = [literal for dialect in DIALECTS for literal in dialect.literals]
        literals += [marker for reasoning in REASONINGS for marker in (reasoning.open, reasoning.close)]
        found = {atom for literal in literals for atom in atoms(literal) if is_marker(atom) and atom[-1] in ">]"}
        special += [*sorted(found), "<|start|>", "<|python_tag|>", "<|call|>", "<|return|>", "<|end|>"]
    spellings = [b"<0x%02X>" % byte for byte in range(256)] + [word.replace(" ", "▁").encode() for word in words]
    values = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": spellings + [text.encode() for text in special],
        "tokenizer.ggml.token_type": np.array([6] * 256 + [1] * len(words) + [3] * len(special)),
        "tokenizer.ggml.eos_token_id": len(pieces),
        "tokenizer.ggml.bos_token_id": len(pieces) + 2,
        "tokenizer.ggml.add_bos_token": add_bos,
        "tokenizer.ggml.add_space_prefix": False,
    }
    longest = re.compile(b"|".join(map(re.escape, sorted(pieces, key=len, reverse=True))))
    return Tokenizer.from_metadata(
        Metadata(values), lambda text: list(map(pieces.index, longest.findall(text.encode())))
    )


def admits(new_constraint, tokenizer, text, and_ends=True):
    """Whether a model that wants this text gets it: every token is allowed, and nothing else is forced."""
    constraint, rest = new_constraint(), text.encode()
    for token in tokenizer.encode(text, special="all") + [tokenizer.eos_id] * and_ends:
        forced = b"".join(map(tokenizer.token_bytes, constraint.forced()))
        if not constraint.allows(token) or not (rest.startswith(forced) or (forced.startswith(rest) and not and_ends)):
            return False
        constraint.accept(token)
        rest = rest[len(tokenizer.token_bytes(token)) :]
    return True


def wander(constraint, tokenizer, seed, start="", limit=1500):
    """What a model with no knowledge writes after `start`, given a taste for closing things. None if it never ends."""
    rng = np.random.default_rng(seed)
    pieces = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
    tastes = np.log([30 if piece[:1] in b"\"']}),<" else 1 for piece in pieces], dtype=np.float32)
    tokens = tokenizer.encode(start, special="all")
    for token in tokens:
        constraint.accept(token)

    def draw():
        logits = tastes + rng.gumbel(size=len(tastes)).astype(np.float32)
        while not constraint.allows(token := int(logits.argmax())):
            assert logits[token] > -np.inf, f"no way on from {tokenizer.decode(tokens)!r}"
            constraint.forbid(logits, token)
        return token

    while len(tokens) < limit:
        for token in constraint.forced() or [draw()]:
            if token in tokenizer.end_ids:
                return tokenizer.decode(tokens)
            constraint.accept(token)
            tokens.append(token)
    return None


def parse(prepared, output):
    """(text, reasoning, calls)"""
    parser = prepared.new_parser()
    events = parser.push(output) + parser.finish(False)
    text, reasoning = ("".join(event.text for event in events if event.kind == kind) for kind in ("text", "reasoning"))
    return text, reasoning, [event.tool_call for event in events if event.tool_call]
