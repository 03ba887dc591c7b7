"""Handling of SIGINT and SIGTERM as stop requests, so that work is saved before exiting."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from jaxrl.runtime import distributed

_POLL_SECONDS = 0.5


class SignalHandler:
    """A context in which, once `install` is called, SIGINT and SIGTERM only set `stop`.

    After SIGTERM, leaving the context raises `SystemExit`. All processes of a job must enter the
    context, and a SIGTERM in any of them exits all.

    Attributes:
        stop: Whether either signal was received.
        is_terminated: Whether SIGTERM was received.
    """

    def __init__(self) -> None:
        self.stop = False
        self.is_terminated = False
        self._previous_handlers: dict[int, Callable[[int, FrameType | None], object] | int] = {}
        self._closed = threading.Event()

    def install(self, terminate: bool = False) -> None:
        """Handle SIGINT and, with `terminate`, SIGTERM. An ignored signal remains ignored."""
        signal_numbers = [signal.SIGINT, signal.SIGTERM] if terminate else [signal.SIGINT]
        is_main_thread = threading.current_thread() is threading.main_thread()
        for signal_number in signal_numbers if is_main_thread else ():
            is_ignored = signal.getsignal(signal_number) is signal.SIG_IGN
            if not is_ignored and signal_number not in self._previous_handlers:
                previous = signal.signal(signal_number, self._handle_signal)
                self._previous_handlers[signal_number] = previous or signal.SIG_DFL
        self._read_preemption_notice()

    def synchronize_flags(self) -> tuple[bool, bool]:
        """Combine all processes' `stop` and `is_terminated`, and return the same pair in each."""
        flags = distributed.gather_values([self.stop, self.is_terminated])
        must_stop, must_exit = map(any, zip(*flags, strict=True))
        # Flags are only ever set, as a signal may have arrived during the exchange.
        if must_stop or must_exit:
            self._handle_signal(signal.SIGTERM if must_exit else signal.SIGINT, None)
        return must_stop, must_exit

    def _handle_signal(self, signal_number: int, _: FrameType | None) -> None:
        self.stop = True
        if signal_number == signal.SIGTERM:
            self.is_terminated = True

    def _read_preemption_notice(self) -> None:
        if distributed.has_preemption_notice():
            self._handle_signal(signal.SIGTERM, None)

    def _poll_preemption_notice(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._read_preemption_notice()

    def __enter__(self) -> Self:
        # JAX's handler receives SIGTERM until `install` replaces it.
        if distributed.has_preemption_service():
            threading.Thread(target=self._poll_preemption_notice, daemon=True).start()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        try:
            # A process that exited alone would block the others' next collective.
            if exception_type is None:
                self.synchronize_flags()
        finally:
            for signal_number, handler in self._previous_handlers.items():
                signal.signal(signal_number, handler)
        if self.is_terminated and exception_type in (None, KeyboardInterrupt):
            raise SystemExit(128 + signal.SIGTERM)
