"""Compiles the C glue into a library that is tied to the running Python environment."""

import encodings
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from ingle import __version__
from ingle.base.errors import Error
from ingle.base.storage import replacing

_SOURCES = Path(__file__).parent


def build(directory: Path) -> None:
    """Writes libingle.so, ingle.h and ingle.pc. The compiler is `$CC`, or else `cc`."""
    directory = directory.absolute()
    command = _compile_command()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # A program that is running keeps the library that it loaded, as the file is replaced and not rewritten.
        with replacing(directory / "libingle.so") as draft:
            compiled = subprocess.run([*command, "-o", draft], capture_output=True, text=True, errors="replace")
            if compiled.returncode:
                raise Error(f"{command[0]} could not build libingle.so:\n{compiled.stderr.strip()}")
            draft.chmod(0o755)
        shutil.copyfile(_SOURCES / "ingle.h", directory / "ingle.h")
        (directory / "ingle.pc").write_bytes(os.fsencode(_pkg_config(directory)))
    except OSError as error:
        raise Error(f"cannot write the library to {directory}: {error.strerror}") from error


def _compile_command() -> list[str]:
    if os.name != "posix":
        raise Error("the C library needs POSIX threads and dlopen, which this system lacks")
    libpython, headers = _libpython(), Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise Error(f"Python.h is not in {headers}: install Python's development files (python3-dev on Debian)")
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        raise Error(f"building the library needs a C compiler, and there is no {compiler[0]!r}: install one, or set CC")
    macros = {
        "EXECUTABLE": _c_string(sys.executable),  # not resolved: the link's place names the virtual environment
        "LANDMARK": _c_string(encodings.__file__),
        "USER_SITE": int(bool(site.ENABLE_USER_SITE)),
    }
    own_name = "-Wl,-install_name,@rpath/libingle.so" if sys.platform == "darwin" else "-Wl,-soname,libingle.so"
    return [
        *compiler,
        *("-std=c11", "-O2", "-shared", "-fPIC", "-pthread", own_name, f"-I{headers}"),
        *(f"-DINGLE_PYTHON_{name}={value}" for name, value in macros.items()),
        *(str(_SOURCES / "ingle.c"), str(_SOURCES / "runtime.c"), str(libpython), "-ldl"),
        *("-Xlinker", "-rpath", "-Xlinker", str(libpython.parent)),
    ]


def _libpython() -> Path:
    """A Python that was moved after it was built records the wrong folder, so its own `lib` comes first."""
    stem = f"libpython{sysconfig.get_config_var('LDVERSION')}"
    folders = [Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))]
    for folder in folders:
        for suffix in (".so", ".so.1.0", ".dylib"):
            if (folder / f"{stem}{suffix}").is_file():
                return folder / f"{stem}{suffix}"
    raise Error(
        f"this Python has no shared library ({stem}.so in {folders[-1]}): install it (python3-dev on Debian), "
        "or use a Python that was configured with --enable-shared"
    )


def _c_string(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _pkg_config(directory: Path) -> str:
    prefix = re.sub(r"""([\s#'"\\])""", r"\\\1", str(directory))
    return (
        f"prefix={prefix}\n\n"
        "Name: ingle\n"
        "Description: An in-process runtime for GGUF language models\n"
        f"Version: {__version__}\n"
        "Cflags: -I${prefix}\n"
        "Libs: -L${prefix} -Wl,-rpath,${prefix} -lingle\n"
    )
