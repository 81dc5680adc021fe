"""A batch from start to finish."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from ingle import InvalidRequestError, Model
from ingle.batch.ledger import Ledger
from ingle.batch.rows import Row, answer, read_rows, refusal
from ingle.wire.base import Json

CONCURRENCY = 16

type Answerer = Callable[[Sequence[Row]], Generator[Json]]  # gives one result for each row, in any order


class Summary(NamedTuple):
    rows: int
    resumed: int  # answered by an earlier run
    failed: int


def run_job(
    source: Path, output: Path, model_name: str, answerer: Answerer, on_progress: Callable[[int, int], None]
) -> Summary:
    """`answerer` is not called when nothing is left to answer. `on_progress` is given rows done and rows in all."""
    rows = read_rows(source, model_name)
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


def answer_here(model: Model, concurrency: int, rows: Sequence[Row]) -> Generator[Json]:
    """Keeps `concurrency` requests in the engine, starting them in the order given."""
    model.warm()
    model.activate()
    with ThreadPool(concurrency) as threads:
        yield from threads.imap_unordered(partial(answer, model), rows)
