"""The grammar of a schema's strings and keys, each as the body of one terminal."""

import re
import string

from ingle.chat.data import Json
from ingle.chat.lark import ANY_TEXT, SPACE, rx, text
from ingle.chat.literals import AFTER_STRING, BARE_KEY, Notation
from ingle.chat.regexes import EVERY_CHARACTER, either, literal, spelled_pattern, spelled_text, spellings
from ingle.chat.string_formats import FORMATS

# No model escapes these in a key. Without that choice, the rest of a key can be appended in one step.
_PLAIN_IN_KEYS = string.ascii_letters + string.digits + "_-."
# A backslash that begins no escape, as in `C:\users`, is read as itself.
_STRAY_BACKSLASH = r"""\\[^u]|\\u[0-9a-fA-F]{0,3}[^0-9a-fA-F"'\\]"""


def is_conditioned(node: Json) -> bool:
    return bool(_patterns(node) or node.get("minLength") or "maxLength" in node)


def quoted_string(node: Json, notation: Notation) -> str:
    """Any string of the schema, in each of the notation's quotes."""
    options = []
    for quote in _quotes(notation):
        character = spellings(EVERY_CHARACTER, quote, notation.loose)
        character = either(character, _STRAY_BACKSLASH) if notation.loose else character
        form = rx(f"{quote}{character}*{quote}")
        if notation.inner_quotes:  # a quote ends the string only if punctuation follows
            quotes = f"(?:{quote}{SPACE})+"
            form = rx(f"{quote}(?:{character}|{quotes}[^{literal(AFTER_STRING + quote)}\\s\\\\])*{quotes}")
        if is_conditioned(node):
            escaped = "\\" if notation.inner_quotes else quote  # what cannot stand for itself
            patterns = [spelled_pattern(pattern, escaped, notation.loose) for pattern in _patterns(node)]
            inside = _all_of(node, spellings(EVERY_CHARACTER, escaped, notation.loose), patterns)
            conditioned = f"{text(quote)} {inside} {text(quote)}"
            form = f"({conditioned} {rx(SPACE)}) & {form}" if notation.inner_quotes else conditioned
        options.append(form)
    if notation.quote:
        quote = text(notation.quote)
        options.append(f"{quote} ({raw_string(node)} & ~({ANY_TEXT} {quote} {ANY_TEXT})) {quote}")
    return " | ".join(options)


def raw_string(node: Json) -> str:
    """The text of any string of the schema, with no quotes or escapes."""
    return _all_of(node, "(?s:.)", [spelled_pattern(pattern) for pattern in _patterns(node)])


def exact_string(value: str, notation: Notation, plain: str = "") -> str:
    """A regex for one listed string."""
    options = [quote + spelled_text(value, quote, notation.loose, plain) + quote for quote in _quotes(notation)]
    if notation.inner_quotes:
        options += [literal(quote + value + quote) for quote in "\"'" if _reads_unescaped(value, quote)]
    if notation.quote and notation.quote not in value:
        options.append(literal(notation.quote + value + notation.quote))
    return either(*options)


def exact_key(key: str, notation: Notation, every_escape: bool = False) -> str:
    """A regex for one listed key."""
    quoted = exact_string(key, notation, plain="" if every_escape else _PLAIN_IN_KEYS)
    return either(quoted, literal(key)) if notation.loose and re.fullmatch(BARE_KEY, key) else quoted


def any_key(node: Json, notation: Notation) -> str:
    """Any key that is a string of the schema."""
    quoted = quoted_string(node, notation.for_keys)
    return f"{quoted} | ({rx(BARE_KEY)} & {raw_string(node)})" if notation.loose else quoted


def _reads_unescaped(value: str, quote: str) -> bool:
    return quote in value and not re.search(rf"\\|{quote}\s*[{re.escape(AFTER_STRING)}]", value)


def _quotes(notation: Notation) -> str:
    return "\"'" if notation.loose else '"'


def _patterns(node: Json) -> list[str]:
    return [pattern for pattern in (node.get("pattern"), FORMATS.get(node.get("format", ""))) if pattern]


def _all_of(node: Json, character: str, patterns: list[str]) -> str:
    least, most = int(node.get("minLength", 0)), node.get("maxLength")
    if least or most is not None or not patterns:
        patterns = [f"{character}{{{least},{'' if most is None else int(most)}}}", *patterns]
    return f"({' & '.join(map(rx, patterns))})"
