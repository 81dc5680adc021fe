"""Bulk work under way, such as embedding many texts."""

from collections.abc import Generator
from typing import Any, Self

from ingle.engine import jobs
from ingle.engine.loop import Engine


class Job[T]:
    """Wait for it with `result()` or `await`. Leaving its `with` block, or dropping it, cancels it."""

    def __init__(self, job: jobs.Job[T], engine: Engine, model: object) -> None:
        self._job, self._engine = job, engine
        self._model = model  # dropping the model would end the job
        engine.submit_job(job)

    @property
    def done(self) -> bool:
        return self._job.done

    def result(self) -> T:
        """Waits for the end. Raises `StateError` if it was cancelled."""
        return self._engine.result_of(self._job)

    def cancel(self) -> None:
        self._job.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return self._result_async().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._job.done:
            self._engine.cancel_soon(self._job)

    async def _result_async(self) -> T:
        self._engine.check_process()
        with self:
            while not self.done:
                await self._job.wait_async(self._job.on_done, lambda: self.done)
            return self._job.result()
