"""Converts a Hugging Face safetensors checkpoint to one GGUF file, which llama.cpp loads too."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.base.storage import replacing
from ingle.gguf.checkpoint.documents import Keys, understanding
from ingle.gguf.checkpoint.network import Network, read_network
from ingle.gguf.checkpoint.vocabulary import read_vocabulary
from ingle.gguf.checkpoint.weights import Weight, list_weights
from ingle.gguf.naming import DEFAULT_TYPE, Source, locate
from ingle.gguf.types import BY_NAME

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "TQ2_0", "TQ1_0")


def convert(source: Source, out: Path, type: str = DEFAULT_TYPE, progress: bool = False) -> None:
    """`source` is a checkpoint's folder or `owner/repo`. `out` appears whole or not at all."""
    kind, out = check_type(type), Path(out)
    where, quant = locate(source)
    if quant and quant.upper() != kind:
        raise InvalidRequestError(
            f"the source asks for {quant} but the type is {kind}: leave out :{quant} and set the type"
        )
    if out.is_dir() or not out.parent.is_dir():
        raise ModelFileError(f"cannot write {out}: it must name a file in a folder that exists")
    if isinstance(where, str):
        from ingle.gguf import hub

        folder = hub.download_checkpoint(where, hub.list_files(where), progress)
    elif where.is_dir():
        folder = where
    else:
        raise ModelFileError(f"{where} is a file; only a checkpoint's folder or owner/repo can be converted")

    network = read_network(folder)
    weights = list_weights(folder, network, BY_NAME[kind])
    keys = {
        "general.name": _name(folder),
        **_type_keys(kind),
        **network.keys,
        **read_vocabulary(folder, network.vocab_size),
    }
    try:
        with replacing(out) as draft:
            _write(draft, network, keys, weights, progress)
            draft.chmod(0o600 | (folder / "config.json").stat().st_mode & 0o044)  # as private as its source
    except OSError as error:
        raise ModelFileError(f"cannot write {out}: {error.strerror or error}") from error


def check_type(name: str) -> str:
    if not isinstance(name, str) or name.upper() not in TYPES:
        raise InvalidRequestError(f"a checkpoint cannot be converted to {name!r}, only to {', '.join(TYPES)}")
    return name.upper()


def _name(folder: Path) -> str:
    """A download lies in models--OWNER--NAME/snapshots/COMMIT."""
    folder = folder.resolve()
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return name.encode(errors="replace").decode()


def _type_keys(kind: str) -> Keys:
    name = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
    return {"general.file_type": int(gguf.LlamaFileType[name]), "general.quantization_version": gguf.GGML_QUANT_VERSION}


def _write(path: Path, network: Network, keys: Keys, weights: list[Weight], progress: bool) -> None:
    with closing(gguf.GGUFWriter(path, network.architecture)) as writer:
        for name, values in network.derived_tensors.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for weight in weights:
            size, stored = weight.type.size_of(math.prod(weight.shape)), gguf.GGMLQuantizationType(weight.type.id)
            writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, stored)
        with understanding(weights[0].file.parent):
            for key, value in keys.items():
                _add_key(writer, key, value)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in network.derived_tensors.values():
            writer.write_tensor_data(values)
        for weight in _with_bar(weights) if progress else weights:
            writer.write_tensor_data(weight.read())


def _add_key(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    if isinstance(value, np.int32):
        writer.add_int32(key, int(value))
    elif type(value) is int:
        writer.add_uint32(key, value)
    elif value is not None:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _with_bar(weights: list[Weight]) -> Iterable[Weight]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        yield from bar.track(weights, description="Converting")
