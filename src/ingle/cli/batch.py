"""`ingle batch`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ingle import InvalidRequestError, UnsupportedModelError
from ingle.batch.cluster import answer_on_ray
from ingle.batch.job import CONCURRENCY, Answerer, answer_here, run_job
from ingle.batch.origin import Origin
from ingle.cli import terminal
from ingle.cli.flags import NO_MODEL_FLAGS, ModelFlags, Source

_ROWS_FAILED = 3  # the exit status of a job that ran to its end, and has error rows

_Count = Parameter(validator=validators.Number(gte=1, lte=1024))


def batch(
    model: Source,
    input: Path,
    output: Path,
    /,
    *,
    concurrency: Annotated[int, _Count] = CONCURRENCY,
    ray: str | None = None,
    actors: Annotated[int | None, _Count] = None,
    config: ModelFlags = NO_MODEL_FLAGS,
) -> int:
    """Answer an OpenAI batch file, here or on Ray.

    The exit status is 3 if any row failed.

    Args:
        input: JSON Lines, each with custom_id, method, url and body.
        output: Where the results go. If an earlier run left some there, the job resumes.
        concurrency: Requests that each copy of the model works on at once.
        ray: The address of a Ray cluster, or local to start one.
        actors: Copies of the model on the cluster. By default, one for each node.
    """
    if actors and not ray:
        raise InvalidRequestError("--actors needs --ray")
    with config.open(model) as cold:
        if cold.info.problem:
            raise UnsupportedModelError(cold.info.problem)
        origin = Origin.of(cold)
        answerer: Answerer = partial(answer_here, cold, origin, concurrency)
        if ray:
            source = str(Path(model).absolute()) if Path(model).exists() else model
            answerer = partial(answer_on_ray, ray, actors, source, config.config(), origin, concurrency)

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
            rows = bar.add_task("Rows", total=None)
            summary = run_job(
                input,
                output,
                origin,
                answerer,
                lambda done, total: bar.update(rows, completed=done, total=total),
            )
    answered = summary.rows - summary.failed
    terminal.note(f"{output}: {answered} answered ({summary.resumed} by an earlier run), {summary.failed} failed.")
    return _ROWS_FAILED if summary.failed else 0
