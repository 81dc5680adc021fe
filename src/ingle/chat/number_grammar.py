"""The grammar of a schema's numbers, with trailing zeros and exponents, which llguidance refuses under a bound.

Refused at its `e`, `1e-3` would be left standing as 1.
"""

import math
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ingle.base.errors import GrammarError
from ingle.chat.data import Json
from ingle.chat.lark import Lark, rx
from ingle.chat.regexes import digits, either, literal

_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_ZEROS = r"(?:\.0{1,16})?"
_EXPONENTS = range(-307, 308)  # at which a float is normal
_WHOLE_EXPONENTS = range(16)  # at which it is exact


class _Bound(NamedTuple):
    value: Decimal
    exclusive: bool

    def scaled(self, exponent: int) -> _Bound:
        return _Bound(self.value.scaleb(exponent), self.exclusive)

    def __neg__(self) -> _Bound:
        return _Bound(-self.value, self.exclusive)


def number_rule(lark: Lark, node: Json, whole_floats: bool) -> str:
    """`whole_floats` lets an integer be written as `3.0` or `3e2`, for a reader that makes it an integer again."""
    is_integer = node["type"] == "integer"
    limits = {key: node[key] for key in _LIMITS if key in node}
    if "multipleOf" in limits:
        return lark.json({"type": node["type"]} | limits, spaced=False)
    if not (limits or is_integer):
        return lark.regex(f"-?{_WHOLE}{_FRACTION}(?:[eE][+-]?[0-9]{{1,3}})?")
    return lark.terminal(_between(_bound(node, "inimum", 1), _bound(node, "aximum", -1), is_integer, whole_floats))


def exact_number(value: float, whole_floats: bool) -> str:
    """A regex for one listed number."""
    if value != int(value):
        return either(literal(repr(value)), f"{literal(f'{Decimal(repr(value)):f}')}0{{0,16}}")
    return str(int(value)) + (_ZEROS if whole_floats or isinstance(value, float) else "")


def _bound(node: Json, stem: str, inward: int) -> _Bound:
    """The tighter of a bound's two keywords. In draft 4, the exclusive one is a flag on the other."""
    inclusive, exclusive = node.get(f"m{stem}", -inward * math.inf), node.get(f"exclusiveM{stem}", False)
    if isinstance(exclusive, bool) or inward * inclusive > inward * exclusive:
        return _Bound(Decimal(repr(inclusive)), exclusive is True)
    return _Bound(Decimal(repr(exclusive)), True)


@lru_cache(maxsize=256)
def _between(low: _Bound, high: _Bound, is_integer: bool, whole_floats: bool) -> str:
    """A terminal's body for the numbers between the bounds."""
    if low.value > high.value or (low.value == high.value and (low.exclusive or high.exclusive)):
        raise GrammarError("no number is between the schema's minimum and maximum")
    shape = _WHOLE + (_ZEROS * whole_floats if is_integer else _FRACTION)
    mantissa, exponents = ("[1-9]", _WHOLE_EXPONENTS) if is_integer else ("[1-9]" + _FRACTION, _EXPONENTS)
    sides = [("", low, high)] * (high.value >= 0) + [('"-"', -high, -low)] * (low.value < 0)
    options = []
    for sign, least, most in sides:
        options.append(f"{sign} {_magnitudes(shape, least, most)}")
        if is_integer and not whole_floats:
            continue
        # A mantissa has bounds of its own only at the power of ten in which a bound lies.
        turns = {bound.value.adjusted() + step for bound in (least, most) for step in (0, 1)}
        for first, end in pairwise(sorted({exponents.start, exponents.stop, *filter(exponents.__contains__, turns)})):
            if limits := _mantissa_limits(least, most, first):
                options.append(f"{sign} {_magnitudes(mantissa, *limits)} {rx(_exponent(first, end - 1))}")
    return " | ".join(options)


def _mantissa_limits(least: _Bound, most: _Bound, power: int) -> tuple[_Bound, _Bound] | None:
    """The bounds on a mantissa from 1 to 10, if there is room for one."""
    least, most = least.scaled(-power), most.scaled(-power)
    if least.value >= 10 or most.value < 1:
        return None
    return least if least.value >= 1 else _Bound(Decimal(-1), False), min(most, _Bound(Decimal(10), False))


def _magnitudes(shape: str, least: _Bound, most: _Bound) -> str:
    conditions = [rx(shape)]
    if least.value >= 0:
        conditions.append(rx(_above(least.value, or_equal=not least.exclusive)))
    if most.value.is_finite():
        conditions.append(f"~{rx(_above(most.value, or_equal=most.exclusive))}")
    return f"({' & '.join(conditions)})"


def _above(bound: Decimal, or_equal: bool) -> str:
    """A regex for the decimals that are greater than the bound, which is not negative."""
    whole, _, fraction = f"{abs(bound):f}".partition(".")
    fraction, width = fraction.rstrip("0"), len(whole)
    wholes = [f"[1-9][0-9]{{{width},}}"]
    if whole != "9" * width:
        wholes.append(digits(int(whole) + 1, 10**width - 1, width, 10))
    fractions = [f"{fraction[:place]}[{int(digit) + 1}-9]" for place, digit in enumerate(fraction) if digit != "9"]
    fractions.append(fraction + ("" if or_equal else "0*[1-9]"))
    same_whole = [whole] * (or_equal and not fraction)
    return either(either(*wholes) + _FRACTION, rf"{whole}\.{either(*fractions)}[0-9]*", *same_whole)


def _exponent(first: int, last: int) -> str:
    sides = [(r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)]
    options = [
        sign + digits(low, min(high, 10**width - 1), width, 10)
        for sign, low, high in sides
        for width in (1, 2, 3)
        if low <= min(high, 10**width - 1)
    ]
    return f"[eE]{either(*options)}"
