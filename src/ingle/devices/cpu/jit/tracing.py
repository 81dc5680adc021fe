"""The two kinds of function that kernels are made of.

A `compiled` function is Numba's: it holds the loops and branches. A `traced` one is straight-line code on tiles. It
runs once, at compile time, on `Value`s and `Pointer`s, so its Python loops unroll and its tiles stay in registers.
Either kind may call a traced function. Everything is inlined in the end.

Numba sees a traced function only as an external symbol. The compiler links the bodies in afterwards, which lets any
machine build for any instruction set.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from ingle.devices.cpu.jit.values import ELEMENTS, FLOAT, Pointer, Value, builder, element_of, vector

# Annotations. A kernel's parameters are read from its operation by these, and by `int` and `float` (float32).
type Bytes = Annotated[Any, "uint8"]
type U16 = Annotated[Any, "uint16"]
type I32 = Annotated[Any, "int32"]
type I64 = Annotated[Any, "int64"]
type F32 = Annotated[Any, "float32"]
type Tile = Any  # or a scalar, wherever that makes sense
type Function = Callable[..., Any]


BODIES: dict[str, Any] = {}  # symbol -> the LLVM module that defines it


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, rows: int, registers: int, element: Any) -> None:
        self.rows, self.registers, self.element = rows, registers, element
        super().__init__(f"Tile({rows}, {registers}, {element})")


@register_model(TileType)
class TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: TileType) -> None:
        super().__init__(manager, kind, ir.ArrayType(vector(kind.element), kind.rows * kind.registers))


def _llvm_type(kind: Any) -> Any:
    return default_manager.lookup(kind).get_value_type()


def _from_numba(kind: Any, value: Any) -> Any:
    b = builder.get()
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.CPointer):
        return Pointer(value, kind.dtype.name)
    if isinstance(kind, TileType):
        n = kind.registers
        return Value([[b.extract_value(value, r * n + v) for v in range(n)] for r in range(kind.rows)])
    return Value([[b.fptrunc(value, FLOAT) if kind == types.float64 else value]])


def _to_numba(result: Any) -> tuple[Any, Any]:
    b = builder.get()
    if result is None:
        return types.none, _llvm_type(types.none)(None)
    if isinstance(result, Pointer):
        return types.CPointer(getattr(types, result.dtype)), result.to(ELEMENTS[result.dtype])
    if isinstance(result, tuple):
        kinds, values = zip(*map(_to_numba, result), strict=True)
        kind = types.BaseTuple.from_types(kinds)
        packed = _llvm_type(kind)(ir.Undefined)
        for i, value in enumerate(values):
            packed = b.insert_value(packed, value, i)
        return kind, packed
    first = result.cells[0][0]
    if isinstance(first.type, ir.VectorType):
        kind = TileType(len(result.cells), len(result.cells[0]), element_of(first))
        return kind, cgutils.pack_array(b, [cell for row in result.cells for cell in row])
    return {"float": types.float32, "i1": types.boolean, "i32": types.int32, "i64": types.int64}[str(first.type)], first


@cache
def _trace(function: Function, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """The Numba type of the result, and the LLVM function."""
    name = f"traced.{function.__name__}.{len(BODIES)}"
    module = BODIES[name] = ir.Module()
    parameters = [_llvm_type(kind) for kind in kinds]
    body = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    builder.set(ir.IRBuilder(body.append_basic_block()))
    kind, result = _to_numba(function(*map(_from_numba, kinds, body.args, strict=False)))
    builder.get().ret(result)
    body.ftype.return_type = body.return_value.type = result.type  # known only now
    llvm.add_symbol(name, 1)  # Numba links what it compiles, though that copy never runs
    return kind, body


def _expose(callee: Function, function: Function, *accepted: Any) -> None:
    """Makes compiled code run `function` where it calls `callee` with arguments of the `accepted` classes, if any."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = callee, not accepted

        def generic(self, kinds: tuple[Any, ...], _: Any) -> Any:
            return _trace(function, kinds)[0](*kinds) if all(map(isinstance, kinds, accepted, strict=False)) else None

    def lower(_: Any, b: Any, signature: Any, arguments: Any) -> Any:
        body = _trace(function, signature.args)[1]
        return b.call(cgutils.get_or_insert_function(b.module, body.ftype, body.name), arguments)

    infer_global(callee, types.Function(Template))
    lower_builtin(callee, *(accepted or [types.VarArg(types.Any)]))(lower)


def traced[F: Function](function: F) -> F:
    _expose(function, function)
    return function


def compiled[F: Function](function: F) -> F:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(**options)(function)  # type: ignore[no-any-return]


for _addition in (operator.add, operator.iadd):
    _expose(_addition, Pointer.__add__, types.CPointer, types.Integer)
