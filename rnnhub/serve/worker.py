"""One model's queue and thread. Jobs that arrive during a batch form the next, so there is no batching delay."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from rnnhub.serve import limits

T = TypeVar("T")


@dataclass(eq=False)
class Job:
    function: Callable[[list[Any]], list[Any]]  # returns a result for each item
    items: list[Any]
    batch_key: object  # jobs with equal keys have equivalent functions, and may share a batch
    cost: float  # as a fraction of the maximum for one request


class Worker:
    """A batching queue. Only the event loop's thread calls its methods, so they need no lock."""

    def __init__(self) -> None:
        self.queue: dict[Job, asyncio.Future] = {}  # oldest first
        self.job_count = self.batch_count = 0  # completed
        self._executor = ThreadPoolExecutor(1, "rnnhub-serve")
        self._drain_task: asyncio.Task | None = None

    def check_capacity(self, cost: float) -> None:
        """Reject a new request if the queue is full. The later jobs of a stream are not checked again."""
        total_cost = cost + sum(job.cost for job in self.queue)
        if len(self.queue) >= limits.MAX_QUEUED_REQUESTS or total_cost > limits.MAX_QUEUED_COST:
            raise limits.make_overload_error()

    async def run_job(self, job: Job) -> list[Any]:
        """Return the job's results. Cancellation removes it from the queue."""
        future = self.queue[job] = asyncio.get_running_loop().create_future()
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        try:
            outcome = await future
        finally:
            self.queue.pop(job, None)
        if isinstance(outcome, BaseException):
            raise outcome if isinstance(outcome, Exception) else RuntimeError(repr(outcome))
        return outcome

    async def run_function(self, function: Callable[..., T], *arguments: object, cost: float = 0) -> T:
        """Call `function` in the worker thread, as a job that is never batched."""
        (result,) = await self.run_job(Job(lambda _: [function(*arguments)], [None], object(), cost))
        return result

    async def _drain_queue(self) -> None:
        while self.queue:
            batch = self._select_batch()
            futures = [self.queue.pop(job) for job in batch]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._executor, _run_batch, batch)
            self.job_count, self.batch_count = self.job_count + len(batch), self.batch_count + 1
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)

    def _select_batch(self) -> list[Job]:
        """Return the oldest job and those with the same key, up to a total cost of 1."""
        first, *others = self.queue
        batch, cost = [first], first.cost
        for job in others:
            if job.batch_key == first.batch_key and cost + job.cost <= 1:
                batch.append(job)
                cost += job.cost
        return batch


def _run_batch(batch: list[Job]) -> list[list[Any] | BaseException]:
    """Run jobs together. After a failure, retry them separately, so that only its cause gets the error."""
    try:
        results = iter(batch[0].function([item for job in batch for item in job.items]))
    except BaseException as error:  # a panic in the tokenizer is not an Exception
        return [error] if len(batch) == 1 else [outcome for job in batch for outcome in _run_batch([job])]
    return [list(itertools.islice(results, len(job.items))) for job in batch]
