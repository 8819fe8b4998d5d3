"""Signal handling that lets a stopped command finish its output files."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class TerminationInterrupt(KeyboardInterrupt):
    """The process received the termination signal `signal_number`, and unwinds as it does after Ctrl-C."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def raise_on_termination() -> AbstractContextManager[None]:
    """Return a context in which the first SIGTERM or SIGHUP raises `TerminationInterrupt`.

    Later ones are ignored, because `timeout` and process supervisors send several. A signal that is already handled
    or ignored, as under `nohup`, is left unchanged.
    """
    is_terminating = False

    def raise_once(signal_number: int, _: FrameType | None) -> None:
        nonlocal is_terminating
        if not is_terminating:
            is_terminating = True
            raise TerminationInterrupt(signal_number)

    signal_numbers = [number for number in _TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    return _install_handler(raise_once, signal_numbers)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Run the Python handlers of SIGINT, SIGTERM and SIGHUP only after the block has finished."""
    received_signals: list[int] = []
    signal_numbers = [number for number in (signal.SIGINT, *_TERMINATION_SIGNALS) if callable(signal.getsignal(number))]
    with _install_handler(lambda number, _: received_signals.append(number), signal_numbers):
        yield
    for number in received_signals:
        signal.raise_signal(number)


@contextmanager
def _install_handler(handler: Callable[[int, FrameType | None], None], signal_numbers: Iterable[int]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread can set or run a handler
            for number in signal_numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
