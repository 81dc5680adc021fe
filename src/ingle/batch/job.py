"""A batch from start to finish."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ingle import InvalidRequestError, Model
from ingle.batch.ledger import Ledger
from ingle.batch.origin import Origin
from ingle.batch.rows import Row, answer, read_rows, refusal
from ingle.wire.base import Json

CONCURRENCY = 16

type Answerer = Callable[[Sequence[Row]], Generator[Json]]  # gives one result for each row, in any order


class Summary(NamedTuple):
    rows: int
    resumed: int  # answered by an earlier run
    failed: int


def run_job(
    source: Path, output: Path, origin: Origin, answerer: Answerer, on_progress: Callable[[int, int], None]
) -> Summary:
    """`answerer` is not called when nothing is left to answer. `on_progress` is given rows done and rows in all."""
    rows = read_rows(source, origin)
    with Ledger(output, rows) as ledger:
        resumed = len(ledger.done)
        for row in rows:
            if row.problem:
                ledger.record(refusal(row, InvalidRequestError.code, row.problem))
        on_progress(len(ledger.done), len(rows))
        if pending := [row for row in rows if row.id not in ledger.done]:
            with closing(answerer(pending)) as results:
                for result in results:
                    ledger.record(result)
                    on_progress(len(ledger.done), len(rows))
    return Summary(len(rows), resumed, ledger.failed)


def answer_here(model: Model, origin: Origin, concurrency: int, rows: Sequence[Row]) -> Generator[Json]:
    origin.load(model)
    yield from answer_all(model, concurrency, rows)


def answer_all(model: Model, concurrency: int, rows: Sequence[Row]) -> Generator[Json]:
    """Keeps `concurrency` requests in the engine, starting them in the order given."""
    threads = ThreadPoolExecutor(concurrency)  # multiprocessing's thread pool needs a writable /dev/shm
    try:
        for future in as_completed(threads.submit(answer, model, row) for row in rows):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # unloading the model ends the rows that have started
