"""Schedules requests by cost, in multilevel FIFO queues.

The first `limits.workers` jobs of each queue run, so a job never waits for a slot that a far costlier job holds, and
every queue makes progress. A job starts in the cheapest cost class, and moves up as it reports work.
"""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .limits import Limits

_COST_CLASS_LIMITS = (500_000, 2_250_000, 16_000_000)  # tile pixels; the last class has no limit
_FIRST_LONG_CLASS = 2

INPUT_PIXEL_LIMITS = (1_000_000, 16_000_000)
"""An input above the first is decoded outside the cost classes. One above the second holds a slot while in memory."""


class Scheduler:
    """The queues that all jobs of a server share. `condition` guards them."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.perf_counter) -> None:
        self.limits, self.clock, self.condition = limits, clock, threading.Condition()
        self.cost_queues: list[list[Job]] = [[] for _ in range(len(_COST_CLASS_LIMITS) + 1)]
        self.decode_queue: list[Job] = []
        self.large_input_queue: list[Job] = []
        self.thread_state = threading.local()

    def is_current_job_long(self) -> bool:
        """Return whether the job of the calling thread is in one of the costliest classes."""
        return bool(self.thread_state.job.cost_class >= _FIRST_LONG_CLASS)


class Job:
    """One request, which runs in one thread inside `with`. Only `cancel` may be called from another thread.

    Every method that waits raises `ClientDisconnect` once the job is canceled.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._condition = scheduler, scheduler.condition
        self._queue: list[Job] | None = None
        self._tile_pixels, self._is_canceled = 0, False
        self._start_time = self._resume_time = scheduler.clock()
        self.wait_seconds = 0.0

    def __enter__(self) -> Job:
        self._scheduler.thread_state.job = self
        try:
            self.add_work(0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._leave_queue()
            if self in self._scheduler.large_input_queue:
                self._scheduler.large_input_queue.remove(self)

    @property
    def cost_class(self) -> int:
        """The index of the cost class of the work reported so far."""
        return bisect_left(_COST_CLASS_LIMITS, self._tile_pixels)

    @property
    def run_seconds(self) -> float:
        """The time since the job's creation, without `wait_seconds`."""
        return self._scheduler.clock() - self._start_time - self.wait_seconds

    def cancel(self) -> None:
        """End the job at its current or next wait."""
        with self._condition:
            self._is_canceled = True
            self._condition.notify_all()

    def reserve_input(self, pixel_count: float) -> None:
        """Wait until the job may decode an input of `pixel_count` pixels. `add_work` ends the decoding."""
        scheduler, (small_limit, large_limit) = self._scheduler, INPUT_PIXEL_LIMITS
        with self._condition:
            if pixel_count <= small_limit or self in scheduler.large_input_queue:
                return
            if pixel_count <= large_limit:
                self._move_to_queue(scheduler.decode_queue)
            else:
                self._leave_queue()  # the holder of the large input's slot may need this one
                self._wait_for_slot(scheduler.large_input_queue)

    def add_work(self, tile_pixels: int) -> None:
        """Add `tile_pixels` to the job's cost, and wait for a slot in the resulting cost class."""
        self._tile_pixels += tile_pixels
        with self._condition:
            self._move_to_queue(self._scheduler.cost_queues[self.cost_class])

    def yield_turn(self) -> None:
        """Pause while cheaper jobs exist, but no longer than the job has just run, so that it cannot starve.

        Raises a 504 `HTTPException` if the job has run longer than the timeout.
        """
        scheduler, timeout = self._scheduler, self._scheduler.limits.count_timeout_seconds
        cheaper_queues = scheduler.cost_queues[: self.cost_class]
        with self._condition:
            self._wait_until(lambda: not any(cheaper_queues), scheduler.clock() - self._resume_time)
        if self.run_seconds > timeout:
            raise HTTPException(504, f"the count exceeded the timeout of {timeout:g} s: count the image in parts")

    def _move_to_queue(self, queue: list[Job]) -> None:
        if queue is not self._queue:
            self._leave_queue()
            self._queue = queue
            self._wait_for_slot(queue)

    def _leave_queue(self) -> None:
        if self._queue is not None:
            self._queue.remove(self)
            self._queue = None
        self._condition.notify_all()

    def _wait_for_slot(self, queue: list[Job]) -> None:
        queue.append(self)
        self._wait_until(lambda: queue.index(self) < self._scheduler.limits.workers)

    def _wait_until(self, predicate: Callable[[], bool], timeout: float | None = None) -> None:
        wait_start_time = self._scheduler.clock()
        self._condition.wait_for(lambda: self._is_canceled or predicate(), timeout)
        self._resume_time = self._scheduler.clock()
        self.wait_seconds += self._resume_time - wait_start_time
        if self._is_canceled:
            raise ClientDisconnect
