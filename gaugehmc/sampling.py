"""`sample`: warm up, draw, and keep the result."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from gaugehmc.checks.gate import Gate
from gaugehmc.errors import InputError, whole_number
from gaugehmc.jit import Device, open_device
from gaugehmc.progress import Report, progress_report
from gaugehmc.run import Run
from gaugehmc.sampler.hmc import HMC, Setting
from gaugehmc.sampler.model import Batch, Model, Observables, Request, as_numbers, checked_arguments
from gaugehmc.sampler.warmup import Warmup, WarmupState
from gaugehmc.storage import directory
from gaugehmc.storage.history import Columns, History, as_run, columns_of, parts_of
from manifolds.tracing import Array

# A checkpoint every few seconds, but never for more than a fiftieth of the time.
_SECONDS_BETWEEN_CHECKPOINTS = 5.0
_RUN_TIME_PER_CHECKPOINT_TIME = 50
# Short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_BATCH = 0.1


def sample(
    target: Model,
    *,
    draws: int,
    warmup: int | None = None,
    chains: int = 1,
    seed: int | None = None,
    method: HMC | None = None,
    init: Any = None,
    observables: Observables | None = None,
    device: str | Device = "cpu",
    threads: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Run:
    """Draw from a `Target` or a lattice theory.

    Args:
        draws: Trajectories kept in each chain.
        warmup: Trajectories before those. Left out, it goes on until the action stops drifting.
        seed: Left out, one is drawn and recorded. It fixes the chains, whatever the threads.
        method: What `HMC(...)` leaves out is tuned in warm-up, then frozen.
        init: One state, or one for each chain. A lattice also takes "cold" (its default) or "hot".
        observables: Named functions that give a real number for one point or one whole field.
        device: "cpu", "cuda", or "numpy", which compiles nothing and is slow.
        threads: Left out, all the cores that this process may use.
        out: A run directory. A lattice run that it already holds is resumed or extended.
        progress: Left out, progress is shown if standard error is a terminal.
    """
    method, observables, seed = checked_arguments(target, method, observables, seed)
    draws, chains = whole_number("draws", draws, 1), whole_number("chains", chains, 1)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    if not (out is None or isinstance(out, str | os.PathLike)):
        raise InputError(f"out must be the path of a directory, not {out!r}")
    if init is None and not target.manifold.is_connected:
        raise InputError(
            f"no trajectory leads from one piece of {target.manifold} to the other: "
            "give init to choose one, or use SO(n)"
        )
    moves = method.moves(target.term_count)
    opened = open_device(device, threads)

    with contextlib.ExitStack() as stack:
        writer = (
            None
            if out is None
            else stack.enter_context(contextlib.closing(directory.RunWriter(out)))
        )
        if seed is None:
            seed = writer.stored_seed if writer and writer.manifest else secrets.randbits(53)
        settings = {
            "target": repr(target),
            "physics": target.identity,
            "method": method.as_json(),
            "warmup": warmup,
            "chains": chains,
            "seed": seed,
            "start": _describe_start(target, init) if writer else None,
            "observables": list(observables),
            "parts": parts_of(target.manifold),
        }
        request = Request(opened, chains, seed, moves, observables)
        gate = Gate(target, method, opened, seed)
        job = _Job(target, request, Warmup(target, method, moves, warmup), settings, writer)
        job.start(init, draws)
        report = stack.enter_context(progress_report(progress))
        stack.enter_context(job.stopping_cleanly())
        job.pass_gate(gate)
        job.warm_up(report)
        job.pass_gate(gate)
        return job.draw(draws, report)


def _describe_start(target: Model, init: Any) -> str:
    if init is None or isinstance(init, str):
        return "cold" if init is None else init.strip().lower()
    values = np.ascontiguousarray(as_numbers(init, target.manifold))
    return "sha256:" + hashlib.sha256(values.data).hexdigest()


class _Job:
    """A run under way."""

    def __init__(
        self,
        target: Model,
        request: Request,
        warmup: Warmup,
        settings: dict[str, Any],
        writer: directory.RunWriter | None,
    ) -> None:
        self._target, self._request, self._warmup = target, request, warmup
        self._settings, self._writer = settings, writer
        self._is_interrupted = False
        self._next_checkpoint = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def start(self, init: Any, draws: int) -> None:
        """Everything that can be refused is refused here, before the first trajectory."""
        writer, earlier = self._writer, None
        if writer and writer.manifest:
            writer.check_same_run(self._settings)
            with directory.reading(writer.path):
                self._warmup.state = WarmupState(**writer.manifest["warmup"])
                earlier = directory.read_columns(writer.path, writer.manifest)
                state = directory.read_state(writer.path, writer.manifest)
            init = init if state is None else state
        self._chains = self._target.start(self._request, init)
        example = self._columns(self._chains.example(), 0, 0.0)
        self._history = History(example, max(draws, len(earlier["seconds"]) if earlier else 0))
        if earlier:
            self._history.append(earlier)
        else:
            self._commit(None)

    def pass_gate(self, gate: Gate) -> None:
        if gate.must_measure:
            gate.measure(self._warmup.tuned(), self._chains.points(), self._warmup.is_over)

    @contextlib.contextmanager
    def stopping_cleanly(self) -> Iterator[None]:
        """On Ctrl-C, a stored run ends its trajectory and saves. A second one stops it at once."""
        is_main = threading.current_thread() is threading.main_thread()
        if not (
            self._writer
            and is_main
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            yield
            return

        def note_interrupt(*_: Any) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, note_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _columns(self, batch: Batch, forces: int, seconds: float) -> Columns:
        own = self._chains.measure(batch)
        if taken := own.keys() & batch.observables.keys():
            raise InputError(f"the observable {min(taken)!r} is built in: give yours another name")
        return columns_of(batch, {**batch.observables, **own}, forces, seconds)

    def _commit(self, state: Array | None) -> None:
        if self._writer:
            warmup, method = dataclasses.asdict(self._warmup.state), self._warmup.tuned()
            self._writer.commit(self._settings, warmup, method, self._history.columns, state)

    def _checkpoint_if_due(self) -> None:
        began = time.monotonic()
        if self._is_interrupted:
            self._commit(self._chains.points())
            raise KeyboardInterrupt
        if self._writer and began > self._next_checkpoint:
            self._commit(self._chains.points())
            pause = _RUN_TIME_PER_CHECKPOINT_TIME * (time.monotonic() - began)
            self._next_checkpoint = began + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

    def warm_up(self, report: Report) -> None:
        warmup, state, accepted = self._warmup, self._warmup.state, _RunningMean()
        while not warmup.is_over:
            batch = self._chains.advance(state.done, 1, warmup.setting())
            warmup.update(batch)
            report("warm-up", state.done, state.planned, accepted.including(batch))
            self._checkpoint_if_due()

    def draw(self, draws: int, report: Report) -> Run:
        chains, history, accepted = self._chains, self._history, _RunningMean()
        method, warmup = self._warmup.tuned(), self._warmup.state.done
        setting = Setting(method.length, method.steps, method.jitter)
        count = 1
        while history.length < draws:
            began = time.perf_counter()
            batch = chains.advance(warmup + history.length, count, setting)
            seconds = time.perf_counter() - began
            forces = self._request.moves.force_evaluations(setting.steps)
            history.append(self._columns(batch, forces, seconds))
            report("sampling", history.length, draws, accepted.including(batch))
            self._checkpoint_if_due()
            affordable = max(int(count * _SECONDS_PER_BATCH / max(seconds, 1e-6)), 1)
            count = min(affordable, chains.batch_size, draws - history.length)
        final = chains.points()
        self._commit(final)
        return as_run(history.columns, self._settings, method, warmup, final)


class _RunningMean:
    """Of the acceptance."""

    def __init__(self) -> None:
        self._accepted = self._proposed = 0

    def including(self, batch: Batch) -> float:
        self._accepted += int(np.count_nonzero(batch.outcome.accepted))
        self._proposed += batch.outcome.accepted.size
        return self._accepted / self._proposed
