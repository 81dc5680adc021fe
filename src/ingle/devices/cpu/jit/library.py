"""Finds kernels' machine code in the cache, has the rest compiled in child processes, and loads it."""

import ctypes
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ingle.base.child import run_module
from ingle.base.errors import UnsupportedModelError
from ingle.base.storage import cache_dir, replacing
from ingle.devices.cpu.jit.isa import InstructionSet

log = logging.getLogger("ingle.jit")

MAX_COMPILERS = 4  # each takes about 250 MB

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Kernel(NamedTuple):
    """Names a function that returns a kernel, and what to call it with."""

    module: str
    factory: str
    settings: tuple[str | int, ...] = ()


class Loaded:
    """A kernel's code in this process's memory, for as long as this object lives."""

    def __init__(self, record: bytes) -> None:
        fields = json.loads(record)
        self.parameters: list[str] = fields["parameters"]
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(bytes.fromhex(fields["code"])))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")
        self.function = _Entry(self.address)

    def call(self, units: int, scratch: NDArray[np.uint8], **arguments: int) -> None:
        """Does all the units on this thread, without the GIL."""
        values = np.array([arguments[name] for name in self.parameters], np.int64)
        self.function(values.ctypes.data, 0, units, scratch.ctypes.data)


def source_digest(*others: str) -> str:
    """Changes whenever a kernel could compile to something else, or one of the `others` of ingle's files changes."""
    package = Path(__file__).parents[3]
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.platform}".encode())
    patterns = ("devices/*.py", "devices/cpu/**/*.py", "gguf/types.py", *others)
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


class _Cache:
    """A file is a checksum and then the compiler's record. Whatever is wrong with it, the kernel is compiled again."""

    def __init__(self, isa: InstructionSet) -> None:
        machine = isa.machine or llvm.get_process_triple().split("-")[0]
        self.folder = cache_dir() / "kernels" / f"{machine}-{isa.name}-{source_digest()}"

    def _path(self, kernel: Kernel) -> Path:
        return self.folder / "-".join(map(str, (kernel.module, kernel.factory, *kernel.settings)))

    def _checksum(self, kernel: Kernel, record: bytes) -> bytes:
        return hashlib.sha256(f"{self.folder.name} {kernel}".encode() + record).digest()

    def read(self, kernel: Kernel) -> bytes | None:
        try:
            with self._path(kernel).open("rb") as file:
                trusted = _is_private(self.folder.stat()) and _is_private(os.fstat(file.fileno()))
                checksum, record = file.read(32), file.read()
        except OSError:
            return None
        return record if trusted and checksum == self._checksum(kernel, record) else None

    def write(self, records: dict[Kernel, bytes]) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(self.folder.stat()):
                raise PermissionError("other users can write there")
            for kernel, record in records.items():
                with replacing(self._path(kernel)) as draft:
                    draft.write_bytes(self._checksum(kernel, record) + record)
        except OSError as error:
            log.warning("Kernels cannot be kept in %s, so each start will compile them: %s", self.folder, error)


def _compile(kernels: list[Kernel], isa: InstructionSet) -> dict[Kernel, bytes]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    # Numba's own optimiser has nothing to gain before the traced code is linked in.
    environment |= {"INGLE_ISA": isa.name, "NUMBA_OPT": "0"}
    try:
        done = run_module("ingle.devices.cpu.jit.compiler", map(json.dumps, kernels), environment)
    except OSError as error:
        raise UnsupportedModelError(f"Cannot start {sys.executable!r} to compile kernels: {error}") from error
    if done.returncode:
        detail = done.stderr.decode(errors="replace")[-4000:]
        raise UnsupportedModelError(f"The kernel compiler failed with status {done.returncode}: {detail}")
    return dict(zip(kernels, done.stdout.splitlines()[-len(kernels) :], strict=True))


def machine_code(kernels: Iterable[Kernel], isa: InstructionSet, processes: int = 1) -> dict[Kernel, bytes]:
    """The compiler's record of each kernel. Any machine can get these for any instruction set."""
    cache = _Cache(isa)
    cached = {kernel: cache.read(kernel) for kernel in sorted(set(kernels))}
    records = {kernel: record for kernel, record in cached.items() if record}
    if missing := [kernel for kernel in cached if kernel not in records]:
        log.info("Compiling %d kernels for %s; later starts will reuse them", len(missing), isa.name)
        count = min(processes, MAX_COMPILERS, len(missing))
        with ThreadPoolExecutor(count) as executor:
            shares = executor.map(lambda i: _compile(missing[i::count], isa), range(count))
            fresh = {kernel: record for share in shares for kernel, record in share.items()}
        cache.write(fresh)
        records |= fresh
    return records


def load(kernels: Iterable[Kernel], isa: InstructionSet, processes: int = 1) -> dict[Kernel, Loaded]:
    return {kernel: Loaded(record) for kernel, record in machine_code(kernels, isa, processes).items()}
