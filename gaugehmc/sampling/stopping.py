"""When a run saves, and when it stops before its end: on a signal, or at a wall-time limit."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from gaugehmc.parallel.ranks import ALONE, Ranks

# A checkpoint every few seconds, but never for more than a fiftieth of the time.
_SECONDS_BETWEEN_CHECKPOINTS = 5.0
_RUN_TIME_PER_CHECKPOINT_TIME = 50
# Until a checkpoint has been timed.
_ASSUMED_BYTES_PER_SECOND = 1e8
_MARGIN = 1.5
# A process that was once suspended must not cut short all that follow it.
_FADING = 0.8
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Clock:
    """It decides when to save and stop. What is sampled never depends on it."""

    def __init__(self, wall_time: float | None, ranks: Ranks = ALONE) -> None:
        now, self._ranks = time.monotonic(), ranks
        self.is_checkpoint_due = False
        """As of the latest `must_stop`."""
        self._deadline = math.inf if wall_time is None else now + wall_time
        self._next_checkpoint = now + _SECONDS_BETWEEN_CHECKPOINTS
        self._last_lap, self.longest_lap, self._checkpoint_seconds = now, 0.0, 0.0
        self._signal = 0

    def start_laps(self, checkpoint_bytes: int, earlier_longest: float) -> None:
        """An earlier process on the same run may have met a costly measurement that is rare."""
        self._last_lap, self.longest_lap = time.monotonic(), _FADING * earlier_longest
        self._checkpoint_seconds = checkpoint_bytes / _ASSUMED_BYTES_PER_SECOND

    def must_stop(self) -> bool:
        """Asked after each update: has a signal come, or might another and a save be too late?"""
        now = time.monotonic()
        self.longest_lap, self._last_lap = max(self.longest_lap, now - self._last_lap), now
        needed = _MARGIN * (self.longest_lap + self._checkpoint_seconds)
        own = (self._signal, now + needed > self._deadline, now > self._next_checkpoint)
        # What one rank sees, all act on.
        number, is_late, self.is_checkpoint_due = map(
            max, zip(*self._ranks.gathered(own), strict=True)
        )
        self._signal = self._signal or number
        return bool(number or is_late)

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._last_lap = time.monotonic()
        self._checkpoint_seconds = self._last_lap - began
        pause = _RUN_TIME_PER_CHECKPOINT_TIME * self._checkpoint_seconds
        self._next_checkpoint = began + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM take effect at the end of the block. A second Ctrl-C does not wait."""
        is_main = threading.current_thread() is threading.main_thread()
        ours = [
            n for n, usual in _DEFAULT_HANDLERS.items() if is_main and signal.getsignal(n) is usual
        ]

        def note(number: int, _: Any) -> None:
            self._signal = number
            if number == signal.SIGINT:
                signal.signal(number, _DEFAULT_HANDLERS[number])

        for number in ours:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, _DEFAULT_HANDLERS[number])
        self._signal = max(self._ranks.gathered(self._signal))
        if self._signal:
            raise (
                KeyboardInterrupt
                if self._signal == signal.SIGINT
                else SystemExit(128 + self._signal)
            )
