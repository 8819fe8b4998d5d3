"""Prefetches a generator's items in a background thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing

_QUEUE_CAPACITY = 2


def prefetch_items[T](items: Generator[T, None, None], is_droppable: Callable[[T], bool]) -> Generator[T, None, None]:
    """Yield `items` in order, while a thread reads ahead. An exception from `items` is raised after the queued items.

    A droppable item that is still queued is replaced by the next item, if that is droppable too.
    """
    queue: deque[T] = deque()
    failures: list[BaseException] = []
    changed, finished = threading.Condition(), threading.Event()

    def signal_finished() -> None:
        with changed:
            finished.set()
            changed.notify_all()

    def can_produce() -> bool:
        return finished.is_set() or len(queue) < _QUEUE_CAPACITY or is_droppable(queue[-1])

    def produce_items() -> None:
        try:
            with closing(items):
                for item in items:
                    with changed:
                        if queue and is_droppable(queue[-1]) and is_droppable(item):
                            queue.pop()
                        queue.append(item)
                        changed.notify_all()
                        changed.wait_for(can_produce)
                    if finished.is_set():
                        return
        except BaseException as error:
            failures.append(error)
        finally:
            signal_finished()

    thread = threading.Thread(target=produce_items, name="tallyrt-read", daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: queue or finished.is_set())
                if not queue:
                    break
                item = queue.popleft()
                changed.notify_all()
            yield item
    finally:
        signal_finished()
        if thread is not threading.current_thread():  # the garbage collector may close this generator from there
            thread.join()
    if failures:
        raise failures[0]
