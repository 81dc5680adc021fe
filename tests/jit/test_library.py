import json
import logging
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ingle
from ingle.devices.cpu.jit import imports, isa, library
from ingle.devices.cpu.lowering.plan import kernel
from ingle.devices.cpu.thread_pool import WORKER_LOOP

SMALL = kernel("rows", "move")
HEAVY = [
    WORKER_LOOP,
    kernel("matmul", "matmul", "Q4_0"),
    kernel("matmul", "matmul", "F16"),
    kernel("flash_attention", "attend"),
]
RAISING = """
def stepping():
    def kernel(first: int, last: int, scratch, step: int) -> None:
        for i in range(first, last, step):
            scratch[i] = 1
    return kernel"""


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("INGLE_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "ingle.jit")
    return tmp_path


def compiles(caplog):
    caplog.clear()
    assert library.load([SMALL], isa.selected())[SMALL].address
    return any("Compiling" in message for message in caplog.messages)


def only_file(cache):
    (path,) = (path for path in cache.rglob("*") if path.is_file())
    return path


def object_files(name, folder):
    for index, record in enumerate(library.machine_code(HEAVY, isa.INSTRUCTION_SETS[name], 2).values()):
        (path := folder / f"{index}.o").write_bytes(bytes.fromhex(json.loads(record)["code"]))
        yield path


def test_the_cache_is_used_until_it_is_damaged_or_open_to_others(cache, caplog):
    assert compiles(caplog)
    assert not compiles(caplog)
    only_file(cache).write_bytes(only_file(cache).read_bytes()[:-50])
    assert compiles(caplog)
    assert not compiles(caplog)
    only_file(cache).parent.chmod(0o777)
    assert compiles(caplog)
    assert "other users" in caplog.text


def test_a_cache_that_cannot_be_written_only_costs_time(cache, caplog):
    (cache / "kernels").write_text("not a folder")
    assert compiles(caplog)
    assert "cannot be kept" in caplog.text


def test_two_processes_fill_the_cache_and_neither_imports_numba(cache, caplog):
    code = "import sys; from ingle.devices.cpu.jit import isa, library\n"
    code += "from ingle.devices.cpu.lowering.plan import kernel\n"
    code += "library.load([kernel('rows', 'move')], isa.selected()); assert 'numba' not in sys.modules"
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(subprocess.call, [[sys.executable, "-c", code]] * 2)) == [0, 0]
    assert only_file(cache)
    assert not compiles(caplog)


def test_a_kernel_that_can_raise_does_not_compile(cache, monkeypatch):
    (cache / "raising.py").write_text(RAISING)
    monkeypatch.syspath_prepend(cache)
    with pytest.raises(ingle.UnsupportedModelError, match=r"imports .*numba_do_raise"):
        library.load([library.Kernel("raising", "stepping")], isa.selected())


@pytest.mark.skipif(sys.platform != "linux", reason="needs ELF objects")
def test_the_imports_of_object_code_are_read(tmp_path):
    names = set().union(*(imports.elf_imports(path.read_bytes()) for path in object_files("avx2", tmp_path)))
    assert {"memset", "sched_yield"} <= names <= imports.ALLOWED


def disassembly(name, folder):
    if not shutil.which("objdump") or os.uname().machine != "x86_64":
        pytest.skip("needs an x86 objdump")
    return subprocess.check_output(["objdump", "-d", "--insn-width=16", *object_files(name, folder)], text=True)


def test_avx2_code_has_nothing_newer(tmp_path):
    listing = disassembly("avx2", tmp_path)
    assert "vpmaddubsw" in listing
    assert not re.search(r"zmm|%k\d|vpdp|:\t62 ", listing)  # 0x62 begins every AVX-512 instruction


def test_spilled_registers_are_aligned(tmp_path):
    spills = re.findall(r"vmov(?:dq)?([au])\w* +%zmm\d+,\S*\(%r(?:sp|bp|bx)\)", disassembly("avx512vnni", tmp_path))
    assert set(spills) == {"a"}


@pytest.mark.parametrize(("name", "elf_machine"), [("neon", 183), ("avx512vnni", 62)])
def test_any_machine_compiles_for_any_other(tmp_path, name, elf_machine):
    assert {int.from_bytes(path.read_bytes()[18:20], "little") for path in object_files(name, tmp_path)} == {
        elf_machine
    }


def test_an_instruction_set_that_is_unknown_or_absent_is_named(monkeypatch):
    monkeypatch.setenv("INGLE_ISA", "sse9")
    with pytest.raises(ingle.InvalidRequestError, match="sse9"):
        isa.selected()
    absent = next(name for name, each in isa.INSTRUCTION_SETS.items() if each not in isa.supported())
    monkeypatch.setenv("INGLE_ISA", absent)
    with pytest.raises(ingle.UnsupportedModelError, match=absent):
        isa.selected()
