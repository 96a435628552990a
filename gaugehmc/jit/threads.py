"""Runs a queue of kernel launches on a team of threads, without entering Python between them.

Each thread starts on its own share of a launch's blocks, which keeps its cache warm, and then helps
with the others'. A launch ends when its blocks are done, not when every thread has arrived, so a
thread that wakes late, or never, holds nobody up.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gaugehmc.jit.native import NativeFunction

HEADER_WORDS = 4
"""Before its arguments, a launch has its kernel's address, its blocks, its own length in words,
and the blocks that a thread claims at a time."""

# Each launch has a count of finished blocks, then of claimed blocks in each share, 128 bytes apart
# so that no two share a cache line.
_COUNTER_WORDS = 16

_WORKER = """
define void @work(ptr %queue, i64 %launches, ptr %counters, i64 %me, i64 %team, ptr %yield) {
entry:
  %counters.each = add i64 %team, 1
  br label %launch
launch:
  %number = phi i64 [0, %entry], [%number.next, %finished]
  %header = phi ptr [%queue, %entry], [%header.next, %finished]
  %kernel = load ptr, ptr %header
  %blocks.at = getelementptr i64, ptr %header, i64 1
  %blocks = load i64, ptr %blocks.at
  %length.at = getelementptr i64, ptr %header, i64 2
  %length = load i64, ptr %length.at
  %piece.at = getelementptr i64, ptr %header, i64 3
  %piece = load i64, ptr %piece.at
  %arguments = getelementptr i64, ptr %header, i64 4
  %done.index = mul i64 %number, %counters.each
  %done = getelementptr [16 x i64], ptr %counters, i64 %done.index
  br label %share
share:
  %visited = phi i64 [0, %launch], [%visited.next, %look]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %team
  %owner.next = add i64 %owner, 1
  %claimed = getelementptr [16 x i64], ptr %done, i64 %owner.next
  %low.scaled = mul i64 %blocks, %owner
  %low = udiv i64 %low.scaled, %team
  %high.scaled = mul i64 %blocks, %owner.next
  %high = udiv i64 %high.scaled, %team
  br label %claim
claim:
  %mine = phi i64 [0, %share], [%mine.next, %run]
  %taken = atomicrmw add ptr %claimed, i64 %piece monotonic
  %begin = add i64 %low, %taken
  %any = icmp slt i64 %begin, %high
  br i1 %any, label %run, label %report
run:
  %reach = add i64 %begin, %piece
  %fits = icmp slt i64 %reach, %high
  %end = select i1 %fits, i64 %reach, i64 %high
  call void %kernel(ptr %arguments, i64 %begin, i64 %end)
  %count = sub i64 %end, %begin
  %mine.next = add i64 %mine, %count
  br label %claim
report:
  %before = atomicrmw add ptr %done, i64 %mine acq_rel
  %total = add i64 %before, %mine
  %complete = icmp eq i64 %total, %blocks
  br i1 %complete, label %finished, label %look
look:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %team
  br i1 %more, label %share, label %wait
wait:
  %spins = phi i64 [0, %look], [%spins.next, %spin], [0, %rest]
  %seen = load atomic i64, ptr %done acquire, align 8
  %over = icmp eq i64 %seen, %blocks
  br i1 %over, label %finished, label %spin
spin:
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 20000
  br i1 %patient, label %wait, label %rest
rest:
  call void %yield()
  br label %wait
finished:
  %header.next = getelementptr i64, ptr %header, i64 %length
  %number.next = add i64 %number, 1
  %again = icmp slt i64 %number.next, %launches
  br i1 %again, label %launch, label %exit
exit:
  ret void
}
"""

# Its arguments: the call that gives way, the own counter, the step, and a list that ends in null.
_MEETING = """
define void @meet(ptr %arguments, i64 %begin, i64 %end) {
entry:
  %yield = load ptr, ptr %arguments
  %own.at = getelementptr i64, ptr %arguments, i64 1
  %own = load ptr, ptr %own.at
  %step.at = getelementptr i64, ptr %arguments, i64 2
  %step = load i64, ptr %step.at
  %before = atomicrmw add ptr %own, i64 %step acq_rel
  %count = add i64 %before, %step
  br label %next
next:
  %last = phi ptr [%step.at, %entry], [%other.at, %wait]
  %other.at = getelementptr i64, ptr %last, i64 1
  %other = load ptr, ptr %other.at
  %is.end = icmp eq ptr %other, null
  br i1 %is.end, label %exit, label %wait
wait:
  %spins = phi i64 [0, %next], [%spins.next, %spin], [0, %rest]
  %seen = load atomic i64, ptr %other acquire, align 8
  %reached = icmp sge i64 %seen, %count
  br i1 %reached, label %next, label %spin
spin:
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 2000
  br i1 %patient, label %wait, label %rest
rest:
  call void %yield()
  br label %wait
exit:
  ret void
}
"""


@functools.cache
def _meeting() -> NativeFunction:
    return NativeFunction(_MEETING, "meet")


def meeting_launch(own: int, step: int, others: Sequence[int]) -> bytes:
    """Of one block, given the addresses of the counters."""
    arguments = [_worker()[1].value, own, step, *others, 0]
    words = [_meeting().address, 1, HEADER_WORDS + len(arguments), 1, *arguments]
    return np.array(words, np.int64).tobytes()


@functools.cache
def _worker() -> tuple[Any, Any, NativeFunction]:
    """The worker, the system's call for giving way to other threads, and the code's owner."""
    native = NativeFunction(_WORKER, "work")
    pointer, word = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(None, pointer, word, pointer, word, word, pointer)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    return signature(native.address), ctypes.cast(give_way, pointer), native


class Team:
    """The calling thread and `size - 1` others."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._others = ThreadPoolExecutor(max(size - 1, 1), "gaugehmc")

    def run(self, queue: bytes, launches: int, threads: int, keep_alive: Any) -> None:
        """Return when every launch is done. `keep_alive` owns what the launches point to."""
        work, give_way, _ = _worker()
        counters = np.zeros(launches * (threads + 1) * _COUNTER_WORDS, np.int64)

        def join(me: int, owners: Any) -> None:
            work(queue, launches, counters.ctypes.data, me, threads, give_way)

        for me in range(1, threads):
            self._others.submit(join, me, keep_alive)
        join(0, keep_alive)
