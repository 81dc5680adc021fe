"""Loads damaged model files and runs them. Each must work or raise an `ingle.Error`, soon and in little memory.

python -m tests.backends.damage COUNT [FIRST_SEED]
"""

import faulthandler
import random
import resource
import struct
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import gguf

import ingle
from tests.models.random_files import VARIANTS, write_model

INTEGERS = (0, 1, 2, 3, 4, 5, 8, 15, 16, 17, 32, 48, 64, 96, 128, 255, 256, 4096, 2**24, 2**31 - 1, 2**31, 2**32 - 1)
FLOATS = (0.0, -1.0, 1.0, 1e-45, 3e38, float("inf"), float("nan"))


def original(folder, variant):
    """The file's bytes, its header's length, and where the numbers in the header lie."""
    path = write_model(folder / "original.gguf", variant)
    reader = gguf.GGUFReader(path)
    fields = [field for name, field in reader.fields.items() if "tokenizer" not in name or "_id" in name]
    numbers = []
    for field in [*fields, *(tensor.field for tensor in reader.tensors)]:
        offset = field.offset
        for part in field.parts:
            if part.itemsize >= 4:
                weight = 20 if field in fields and part is field.parts[-1] else 1  # settings reach the furthest
                numbers += list(range(offset, offset + part.nbytes, part.itemsize)) * weight
            offset += part.nbytes
    return path.read_bytes(), int(reader.data_offset), numbers


def damaged(rng, data, header_length, numbers):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        kind, at = rng.random(), rng.choice(numbers)
        if kind < 0.45:
            struct.pack_into("<I", data, at, rng.choice(INTEGERS))
        elif kind < 0.6:
            (old,) = struct.unpack_from("<I", data, at)
            struct.pack_into("<I", data, at, rng.choice((old - 1, old + 1, old // 2, old * 2)) % 2**32)
        elif kind < 0.7:
            struct.pack_into("<f", data, at, rng.choice(FLOATS))
        elif kind < 0.93:
            data[rng.randrange(header_length)] ^= 1 << rng.randrange(8)
        elif kind < 0.97:
            at = rng.randrange(header_length, len(data))
            data[at : at + 4096] = rng.randbytes(4096)
        else:
            return data[: rng.randrange(len(data))]
    return data


def outcome(path):
    try:
        with ingle.load(path, backend="native", threads=1, batch_size=96, cache_bytes=1 << 26) as model:
            if model.info.generates:
                model.complete([5] * 70, max_tokens=2)
            else:
                model.embed([[5] * 70])
    except ingle.Error as error:
        if type(error) is ingle.Error and "finite" not in str(error) and "NaN" not in str(error):
            raise  # the engine's wrapping of something unforeseen
        return type(error).__name__
    return "ran"


def main(count, first=0):
    warnings.simplefilter("error")
    faulthandler.enable()
    outcomes, variants = Counter(), sorted(VARIANTS)
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "damaged.gguf"
        originals = {variant: original(Path(name), variant) for variant in variants}
        for seed in range(first, first + count):
            path.write_bytes(damaged(random.Random(seed), *originals[variants[seed % len(variants)]]))
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                outcomes[outcome(path)] += 1
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (1 << 20 if sys.platform == "darwin" else 1 << 10)
    print(dict(outcomes), f"peak memory {peak} MiB")
    assert peak < 1000
    assert outcomes["ran"]
    assert outcomes["ModelFileError"]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
