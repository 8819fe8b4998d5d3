"""The order in which jobs run, with a manual clock."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tallyrt.server.limits import Limits
from tallyrt.server.scheduler import INPUT_PIXEL_LIMITS, Job, Scheduler
from tests.support.server import wait_until

LONG_WORK, LARGE_INPUT = 100_000_000, INPUT_PIXEL_LIMITS[-1] + 1


@pytest.fixture
def clock():
    return SimpleNamespace(seconds=0.0)


@pytest.fixture
def scheduler(clock):
    return Scheduler(Limits(count_timeout_seconds=100), lambda: clock.seconds)


@pytest.fixture
def pauses(scheduler, monkeypatch):
    """The timeout of each wait that would block. Every such wait returns at once, as if it had timed out."""
    timeouts = []
    monkeypatch.setattr(scheduler.condition, "wait_for", lambda is_done, timeout: is_done() or timeouts.append(timeout))
    return timeouts


def test_long_job_pauses_for_a_small_job_no_longer_than_it_ran(scheduler, clock, pauses):
    with Job(scheduler) as long_job:
        long_job.add_work(LONG_WORK)
        assert scheduler.is_current_job_long()
        with Job(scheduler) as small_job:
            assert not scheduler.is_current_job_long()
            for run_seconds in (3, 5):
                clock.seconds += run_seconds
                small_job.yield_turn()
                long_job.yield_turn()
        clock.seconds += 7
        long_job.yield_turn()
    assert pauses == [3, 5]


def test_timeout_excludes_the_time_in_a_queue(scheduler, clock):
    def run_second_job():
        with Job(scheduler) as job:
            clock.seconds += 100
            job.yield_turn()
            clock.seconds += 1
            with pytest.raises(HTTPException, match=r"504.*100 s"):
                job.yield_turn()
        return job.wait_seconds, job.run_seconds

    with ThreadPoolExecutor() as pool:
        with Job(scheduler):
            future = pool.submit(run_second_job)
            wait_until(lambda: len(scheduler.cost_queues[0]) == 2)
            with scheduler.condition:
                clock.seconds += 1000
        assert future.result() == (1000, 101)


def test_large_input_waits_for_the_previous_one_without_a_slot_and_can_be_canceled(scheduler):
    def reserve_large_input(job):
        with job:
            job.reserve_input(LARGE_INPUT)

    with ThreadPoolExecutor() as pool, Job(scheduler) as first_job:
        first_job.reserve_input(LARGE_INPUT)
        first_job.add_work(LONG_WORK)
        future = pool.submit(reserve_large_input, second_job := Job(scheduler))
        wait_until(lambda: len(scheduler.large_input_queue) == 2)
        assert scheduler.cost_queues[0] == []
        second_job.cancel()
        assert isinstance(future.exception(), ClientDisconnect) and scheduler.large_input_queue == [first_job]


@pytest.mark.parametrize("workers", [1, 2])
def test_random_jobs_all_finish_within_the_slot_limits(workers):
    scheduler, slots = Scheduler(Limits(workers=workers)), [threading.Semaphore(workers) for _ in range(5)]

    def run_job(seed):
        generator = random.Random(seed)
        with Job(scheduler) as job:
            job.reserve_input(pixel_count := generator.choice([1, *INPUT_PIXEL_LIMITS, LARGE_INPUT]))
            assert pixel_count < LARGE_INPUT or slots[-1].acquire(blocking=False)
            for _ in range(3):
                job.add_work(int(10 ** generator.uniform(4, 8)))
                assert slots[job.cost_class].acquire(blocking=False)
                threading.Event().wait(0.001)
                job.yield_turn()
                slots[job.cost_class].release()
            if pixel_count == LARGE_INPUT:
                slots[-1].release()

    with ThreadPoolExecutor(17) as pool:
        list(pool.map(run_job, range(60), timeout=60))
    assert not any([*scheduler.cost_queues, scheduler.decode_queue, scheduler.large_input_queue])
