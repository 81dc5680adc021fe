"""The output file, which is also the only record of how far a job has come."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import filelock

from ingle import InvalidRequestError, StateError
from ingle.base.log import logger
from ingle.base.storage import replacing
from ingle.batch.rows import ID_PREFIX, Row
from ingle.wire.base import Json

_ROW_START = b'{"id": "' + ID_PREFIX.encode()


class Ledger:
    """Rows are appended as they finish, and put in the input's order once all have.

    A kill or a full disk can only cut the last line short. Opening drops that line, and the error rows so that they are
    tried again.
    """

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._path = path.resolve()
        self._line_numbers = {row.id: row.line for row in rows}
        self._ids = {known: row.id for row in rows for known in (row.id, row.former_id) if known}
        self._lock = filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"), blocking=False)
        self.done: set[str] = set()
        self.failed = 0

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise InvalidRequestError(f"{self._path} is not a regular file, which the output must be to be resumable")
        self._path.open("ab").close()
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StateError(f"another process is writing {self._path}") from None
        try:
            kept = self._read(keep_errors=False)
            self._rewrite(kept)
            self._file = self._path.open("ab")
        except BaseException:
            self._lock.release()
            raise
        self.done = set(kept)
        if unchecked := sum(key.encode() not in line for key, line in kept.items()):
            logger.warning("%d rows are from ingle 0.1.0, which recorded only the model file's name", unchecked)
        return self

    def __exit__(self, *exception: object) -> None:
        complete = len(self.done) == len(self._line_numbers)
        try:
            with self._naming_errors():
                self._file.close()
            if complete:
                self._rewrite(self._read(keep_errors=True))
        finally:
            self._lock.release()
        if complete:
            Path(self._lock.lock_file).unlink(missing_ok=True)

    def record(self, result: Json) -> None:
        if result["id"] not in self.done:  # a cluster may run a row twice after losing a worker
            with self._naming_errors():
                self._file.write(json.dumps(result).encode() + b"\n")
                self._file.flush()
            self.done.add(result["id"])
            self.failed += result["error"] is not None

    def _read(self, keep_errors: bool) -> dict[str, bytes]:
        lines = {}
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                is_cut = not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)])
                if is_cut or line.isspace():
                    continue
                try:
                    result = json.loads(line)
                    failed = result["error"] is not None
                    is_ours = result["id"] in self._ids or (failed and line.startswith(_ROW_START))
                except ValueError, TypeError, KeyError:
                    is_ours = False
                if not is_ours:
                    raise InvalidRequestError(
                        f"line {number} of {self._path} does not answer this input with this model and these "
                        "settings; name another output file, or delete this one"
                    )
                if keep_errors or not failed:
                    lines[self._ids[result["id"]]] = line
        return lines

    def _rewrite(self, lines: dict[str, bytes]) -> None:
        with self._naming_errors(), replacing(self._path) as draft, draft.open("wb") as file:
            shutil.copymode(self._path, draft)
            file.writelines(lines[key] for key in sorted(lines, key=self._line_numbers.__getitem__))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """A failed write names no file, or a draft that the user never heard of."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error
