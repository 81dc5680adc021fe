"""The compiler's process: takes kernels' names as arguments, and writes their machine code on stdout, one line each.

A kernel is a function `(first, last, scratch, *parameters)` that does units `first` to `last` of an operation. Its
machine code is `void kernel(int64 *arguments, int64 first, int64 last, uint8 *scratch)`.
"""

import importlib
import inspect
import json
import re
import sys
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from ingle.devices.cpu.jit.imports import check_imports
from ingle.devices.cpu.jit.tiles import as_f32
from ingle.devices.cpu.jit.tracing import BODIES, I64, Bytes, Function, compiled, traced
from ingle.devices.cpu.jit.values import INT8, ISA, Pointer, builder


def _argument(annotation: Any, slot: Any) -> Any:
    if annotation is int:
        return slot[0]
    if annotation is float:
        return as_f32(slot)[0]
    return Pointer(builder.get().inttoptr(slot[0].only, INT8.as_pointer()), annotation.__value__.__metadata__[0])


def _to_llvm(kernel: Function, parameters: list[inspect.Parameter]) -> Any:
    body = compiled(kernel)

    @traced
    def unpack(arguments: I64) -> tuple[Any, ...]:
        return tuple(_argument(parameter.annotation, arguments + i) for i, parameter in enumerate(parameters))

    def entry(arguments: I64, first: int, last: int, scratch: Bytes) -> None:
        body(first, last, scratch, *unpack(arguments))

    signature = types.void(types.CPointer(types.int64), types.int64, types.int64, types.CPointer(types.uint8))
    function = numba.cfunc(signature, error_model="numpy")(entry)
    text = re.sub(r"\b(noinline|optnone)\b", "nounwind", function.inspect_llvm())
    # Without this attribute the stack is aligned to 16 bytes, and a spilled register straddles two cache lines.
    module = llvm.parse_assembly(re.sub(r"^(define .*) \{$", r'\1 "stackrealign" {', text, flags=re.MULTILINE))
    for name in [f.name for f in module.functions if f.name in BODIES]:
        module.link_in(llvm.parse_assembly(str(BODIES[name])))
    module.get_function(function.native_name).name = "kernel"
    for part in (*module.functions, *module.global_variables):
        if not part.is_declaration and part.name != "kernel":
            part.linkage = "internal"
            if part.is_function:
                part.add_function_attribute("alwaysinline")
    return module


def _target_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, system = llvm.get_process_triple().split("-", 1)
    target = llvm.Target.from_triple(f"{ISA.machine or machine}-{system}")
    tuning = ["fast-dpwssd"] * ISA.unsigned_dot  # or LLVM splits that instruction in two
    features = ",".join(f"+{feature}" for feature in (*ISA.features, *tuning))
    return target.create_target_machine(features=features, opt=3, reloc="static" if "x86" in target.name else "pic")


def build(module_name: str, factory: str, settings: list[Any]) -> tuple[list[str], bytes]:
    """The names of the kernel's parameters, and its object file."""
    kernel = getattr(importlib.import_module(module_name), factory)(*settings)
    parameters = list(inspect.signature(kernel).parameters.values())[3:]
    module, machine = _to_llvm(kernel, parameters), _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False  # traced code is unrolled already, as far as its author wants
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    code = machine.emit_object(module)
    check_imports((part.name for part in (*module.functions, *module.global_variables) if part.is_declaration), code)
    return [parameter.name for parameter in parameters], code


if __name__ == "__main__":
    # Instructions stay in the order written. Moving them would bunch up the prefetches and spill the tiles.
    for option in ("-instcombine-code-sinking=false", "-pre-RA-sched=source", "-enable-misched=false"):
        llvm.set_option("ingle", option)
    for request in map(json.loads, sys.argv[1:]):
        names, code = build(*request)
        print(json.dumps({"parameters": names, "code": code.hex()}))
