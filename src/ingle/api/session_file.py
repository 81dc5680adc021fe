"""A saved session: a fixed prelude, a JSON header with the messages, then the backend's KV state.

Every version keeps the prelude and the header's `messages`, so any release can continue any other's conversation.
"""

import json
import stat
import struct
import zlib
from pathlib import Path
from typing import Any

from ingle.backends.limits import require_memory
from ingle.base import checks
from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.base.options import Options
from ingle.base.storage import replacing
from ingle.engine.snapshots import Snapshot

MAGIC = b"INGLESES"
VERSION = 1
MAX_HEADER_BYTES = 256 << 20
PRELUDE = struct.Struct("<8sIQQI")  # magic, version, header bytes, state bytes, CRC-32 of both


def write(path: Path, messages: list[dict[str, Any]], snapshot: Snapshot | None) -> None:
    kv = snapshot and {"fingerprint": snapshot.fingerprint, "lora": dict(snapshot.adapters), "tokens": snapshot.tokens}
    try:
        header = json.dumps({"messages": messages, "kv": kv}).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the history cannot be saved as JSON: {error}") from error
    if len(header) > MAX_HEADER_BYTES:
        raise InvalidRequestError(f"the history takes {len(header)} bytes, and the limit is {MAX_HEADER_BYTES}")
    state = snapshot.state if snapshot else b""
    prelude = PRELUDE.pack(MAGIC, VERSION, len(header), len(state), zlib.crc32(state, zlib.crc32(header)))
    try:
        with replacing(path) as draft, draft.open("wb") as out:
            out.writelines((prelude, header, state))
    except OSError as error:
        raise ModelFileError(f"cannot save the session to {path}: {error.strerror}") from error


def read(path: Path) -> tuple[list[dict[str, Any]], Snapshot | None]:
    try:
        version, header, state = _read_parts(path)
    except OSError as error:
        raise ModelFileError(f"cannot read the session {path}: {error.strerror}") from error
    try:
        fields = checks.mapping("its header", json.loads(header))
        messages = [checks.mapping("each message", one) for one in checks.items("messages", fields.get("messages"))]
        kv = fields.get("kv") if version == VERSION else None
        return messages, None if kv is None else _snapshot(checks.mapping("kv", kv), state)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"the session {path} is damaged: {error}") from error


def _read_parts(path: Path) -> tuple[int, bytes, bytes]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise ModelFileError(f"{path} is not a file")
    with path.open("rb") as file:
        prelude = file.read(PRELUDE.size)
        if len(prelude) < PRELUDE.size or not prelude.startswith(MAGIC):
            raise ModelFileError(f"{path} is not a saved ingle session")
        _, version, header_bytes, state_bytes, checksum = PRELUDE.unpack(prelude)
        expected = PRELUDE.size + header_bytes + state_bytes
        if expected != status.st_size:
            raise ModelFileError(f"the session {path} is damaged: it has {status.st_size} bytes, not {expected}")
        if header_bytes > MAX_HEADER_BYTES:
            raise ModelFileError(
                f"the session {path} has {header_bytes} bytes of header; the limit is {MAX_HEADER_BYTES}"
            )
        require_memory(expected, f"reading the session {path}")
        header, state = file.read(header_bytes), file.read(state_bytes)
    if zlib.crc32(state, zlib.crc32(header)) != checksum:
        raise ModelFileError(f"the session {path} is damaged: its checksum is wrong")
    return version, header, state


def _snapshot(kv: dict[str, Any], state: bytes) -> Snapshot | None:
    tokens = [checks.integer("each token", token, 0, 2**31 - 1) for token in checks.items("tokens", kv.get("tokens"))]
    fingerprint, adapters = checks.text("fingerprint", kv.get("fingerprint")), Options(lora=kv.get("lora", {})).lora
    return Snapshot(fingerprint, adapters, tokens, state) if tokens else None
