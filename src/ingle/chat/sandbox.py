"""Jinja as transformers configures it, bounded in time and memory because a template comes with the model file."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ingle.base.errors import TemplateError

MAX_TEMPLATE_CHARACTERS = 256 * 1024
MAX_PROMPT_CHARACTERS = 32 * 1024 * 1024
BASE_SECONDS = 1.0  # of processor time, so that a busy machine fails no template
SECONDS_PER_ITEM = 0.002  # more for each message and tool

_MAX_KEPT = 8 * MAX_PROMPT_CHARACTERS  # all that one render writes or stores, through macros and blocks too
_MAX_INTEGER_BITS = 4096
_LOOP_VARIABLES = "ingle_loop_variables"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"index", "index0", "first", "last"})
_CONTAINERS: tuple[type[Any], ...] = (list, tuple, dict, set, type({}.items()), type({}.values()))
# Filters that never look inside their argument's items, and so need no check.
_SHALLOW_FILTERS = frozenset({"length", "count", "default", "d", "first", "last", "items", "reverse", "attr"})
_TAKE_WIDTHS = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"})
_INDENTING = frozenset({"indent", "expandtabs", "tojson", "wordwrap"})
_STORING = frozenset({"append", "extend", "insert", "update", "setdefault", "add"})


class TemplateLimitError(TemplateError):
    """The template broke the sandbox's rules, so no change to the conversation would help."""


class SandboxedTemplate:
    """A compiled template. Rendering may change the variables that it is given. Thread-safe."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TemplateLimitError(f"the chat template is longer than {MAX_TEMPLATE_CHARACTERS} characters")
        self._environment = _Environment()
        self._environment.meter.start(0)  # Jinja evaluates constant expressions as it compiles
        try:
            tree = self._environment.parse(source)
            self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
            self._template = self._environment.from_string(_Metering().visit(_share_loop_variables(tree)).set_lineno(1))
        except TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from error
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise TemplateError(f"the chat template cannot be compiled: {error}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        self._environment.meter.start(len(variables["messages"]) + len(variables["tools"] or ()))
        try:
            return self._template.render({**variables, _LOOP_VARIABLES: Namespace()})
        except TemplateError:
            raise
        except (SecurityError, RecursionError, MemoryError, OverflowError) as error:
            raise TemplateLimitError(f"the chat template was stopped: {error}") from error
        except Exception as error:  # a template is a program, and can fail as any can
            raise TemplateError(f"the chat template failed: {type(error).__name__}: {error}") from error


class _Meter(threading.local):
    """What the render on this thread has used."""

    def start(self, items: int) -> None:
        self.seconds = BASE_SECONDS + SECONDS_PER_ITEM * items
        self.deadline = time.thread_time() + self.seconds
        self.next_look = 0.0
        self.kept = 0

    def tick(self) -> None:
        if (now := time.monotonic()) > self.next_look:  # the processor clock is the dearer one to read
            self.next_look = now + 0.02
            if time.thread_time() > self.deadline:
                raise TemplateLimitError(f"the chat template ran for more than {self.seconds:.1f} seconds")

    def iterate(self, items: Iterable[Any]) -> Iterator[Any]:
        tick = self.tick
        for item in items:
            tick()
            yield item

    def size(self, value: Any) -> int:
        """About how long the value is as text. A list that holds another twice counts it twice."""
        if isinstance(value, str | bytes):
            return len(value)
        total, waiting = 0, [value]
        while waiting:
            value = waiting.pop()
            if isinstance(value, str):
                total += len(value)
            elif isinstance(value, Namespace):
                waiting.append(_members_of(value))
            elif isinstance(value, _CONTAINERS):
                self.tick()
                _fit(total := total + 4 * len(value))
                waiting += value
                if isinstance(value, dict):
                    waiting += value.values()
        return _fit(total)

    def checked(self, value: Any) -> Any:
        _fit(self.size(value))
        return value

    def keep(self, value: Any) -> Any:
        self.kept += len(value) if type(value) is str else self.size(value)
        if self.kept > _MAX_KEPT:
            _fit(self.kept)
        return value

    def check_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuses a filter or method whose result would be too large, before it is built."""
        self.tick()
        size = self.size(subject)
        sizes = [self.size(argument) for argument in arguments]
        widest = max([*sizes, *(abs(number) for number in arguments if isinstance(number, int))], default=0)
        if name in _TAKE_WIDTHS:
            _fit(widest * 8)
        elif name in _INDENTING:
            _fit(widest * (size if name != "indent" else str(subject).count("\n") + 1))
        elif name == "replace" and len(arguments) > 1 and isinstance(subject, str | bytes):
            _fit(size + subject.count(arguments[0]) * sizes[1])
        elif name == "join" and arguments:
            glue, items = (subject, arguments[0]) if isinstance(subject, str) else (arguments[0], subject)
            _fit(self.size(glue) * len(items))
        elif name in ("format", "format_map", "strftime_now") and isinstance(subject, str):
            if re.search(r"[%:][^\s%:}]{0,4}?(\d{4}|[*{])", subject):
                raise TemplateLimitError("the chat template formats a value to an unbounded width")
            _fit(size + (subject.count("%") + subject.count("{")) * max([1000, *sizes]))
        elif name in ("translate", "replace", "sum"):
            _fit(size * max(sizes, default=1))


def _members_of(namespace: Namespace) -> Any:
    return object.__getattribute__(namespace, "_Namespace__attrs")


def _fit(size: int) -> int:
    if size > MAX_PROMPT_CHARACTERS:
        raise TemplateLimitError(f"the chat template built more than {MAX_PROMPT_CHARACTERS} characters of text")
    return size


def _share_loop_variables(tree: nodes.Template) -> nodes.Template:
    """Lets a macro see the variable of the loop that calls it, as llama.cpp does. In Jinja it would be undefined."""

    def names(node: nodes.Node, *contexts: str) -> set[str]:
        return {name.name for name in node.find_all(nodes.Name) if name.ctx in contexts}

    macros = list(tree.find_all(nodes.Macro))
    in_macros = {id(node) for macro in macros for node in macro.find_all((nodes.For, nodes.Assign))}
    loops = [loop for loop in tree.find_all(nodes.For) if id(loop) not in in_macros]
    scoped = in_macros | {id(node) for loop in loops for node in loop.find_all(nodes.Assign)}
    assigned = [node for node in tree.find_all(nodes.Assign) if id(node) not in scoped]
    shareable = {loop.target.name for loop in loops if isinstance(loop.target, nodes.Name)}
    shareable -= {name for node in assigned for name in names(node, "store")}

    class Sharing(NodeTransformer):
        def visit_Name(self, node: nodes.Name, free: set[str]) -> nodes.Expr:
            return nodes.Getattr(nodes.Name(_LOOP_VARIABLES, "load"), node.name, "load") if node.name in free else node

    shared = set()
    for macro in macros:
        free = (names(macro, "load") - names(macro, "store", "param")) & shareable
        Sharing().visit(macro, free)
        shared |= free
    for loop in loops:
        if isinstance(loop.target, nodes.Name) and (name := loop.target.name) in shared:
            loop.body.insert(0, nodes.Assign(nodes.NSRef(_LOOP_VARIABLES, name), nodes.Name(name, "load")))
    return tree


class _Metering(NodeTransformer):
    """Routes through the meter those loops and expressions that Jinja's sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("iterate", node.iter)
        elif isinstance(node, nodes.Compare):
            if not isinstance(node.expr, nodes.Const) and not isinstance(node.ops[0].expr, nodes.Const | nodes.List):
                node.expr = _through("checked", node.expr)
        elif isinstance(node, nodes.Concat):
            return _through("concatenate", nodes.List(node.nodes))
        elif isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef):
            owner = nodes.Name(node.target.name, "load")
            return nodes.ExprStmt(_through("assign", owner, nodes.Const(node.target.attr), node.node))
        elif isinstance(node, (nodes.List, nodes.Dict, nodes.Tuple)) and getattr(node, "ctx", "load") == "load":
            constant = all(isinstance(item, nodes.Const) for item in node.items)
            return node if constant else _through("checked", node)
        return node


def _through(method: str, subject: nodes.Node, *arguments: nodes.Node) -> nodes.Expr:
    return nodes.Filter(subject, f"meter.{method}", list(arguments), [], None, None)


def _assign(owner: Any, key: str, value: Any) -> None:
    """`{% set owner.key = value %}`, which templates written for llama.cpp also use on messages."""
    if type(owner) not in (Namespace, dict):
        raise TypeError("only a namespace or a mapping can be assigned to")
    owner[key] = value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        meter = self.meter = _Meter()
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            optimized=False,
            finalize=meter.keep,
        )
        del self.globals["lipsum"], self.filters["urlize"], self.filters["pprint"]  # their cost has no simple bound
        self.globals.update(raise_exception=_refuse, strftime_now=self._guard("strftime_now", _strftime_now))
        self.filters.update(tojson=_to_json, from_json=json.loads)
        for name, function in self.filters.items():
            if name not in _SHALLOW_FILTERS:
                self.filters[name] = self._guard(name, function)
        self.filters["meter.iterate"] = meter.iterate
        self.filters["meter.assign"] = _assign
        self.filters["meter.checked"] = meter.checked
        self.filters["meter.concatenate"] = lambda parts: "".join(map(str, meter.checked(parts)))

    def _guard(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja may put a context before the subject

        @wraps(function)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            values = [self._settled(value) for value in arguments]
            self.meter.check_call(name, values[first], [*values[first + 1 :], *keywords.values()])
            return function(*values, **keywords)

        return guarded

    def _settled(self, value: Any) -> Any:
        """A lazy sequence as a list, which can be measured."""
        if isinstance(value, Iterator) and not isinstance(value, LoopContext):
            return [self.meter.keep(item) for item in self.meter.iterate(value)]
        return value

    def concat(self, parts: Iterable[str]) -> str:
        return "".join(self.meter.checked(list(parts)))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most look-ups are of plain data, and can skip the sandbox's slow checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            members = obj
        elif type(obj) is Namespace and not attribute.startswith("_"):
            members = _members_of(obj)
        elif type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        else:
            return super().getattr(obj, attribute)
        return members[attribute] if attribute in members else self.undefined(obj=obj, name=attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reached for the attribute {attribute!r}")

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self.meter.tick()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            arguments = tuple(map(self._settled, arguments))
            self.meter.check_call(method.__name__, subject, [*arguments, *keywords.values()])
        elif isinstance(subject, _CONTAINERS) and method.__name__ in _STORING:
            arguments = self.meter.keep(tuple(map(self._settled, arguments)))
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            result = left + right
            _fit(len(result) if type(result) is str else self.meter.size(result))
            return result
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateLimitError(f"the chat template computed a number of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "%":
            self.meter.check_call("format", left, [right])
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _fit(count * self.meter.size(repeated))
        return super().call_binop(context, operator, left, right)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(f"the chat template refuses this conversation: {message}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
