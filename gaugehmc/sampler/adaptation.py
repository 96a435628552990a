"""Warm-up for a `Target`: the step size, the mass and the trajectory length, pooled over chains.

Warm-up is cut into windows that double. At the end of each, the mass and the length are estimated
from its draws, and dual averaging of the step size starts again. Nothing here reads a clock.

A solver fails where a surface curves too sharply for the step. Such a place walls a chain in,
however good the acceptance is elsewhere, so a ceiling on the step sinks until failures are rare.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit.gpu_arrays import on_host
from gaugehmc.sampler import masses
from gaugehmc.sampler.hmc import Moves, Setting
from gaugehmc.sampler.masses import Masses
from gaugehmc.sampler.methods import NUTS, Method
from gaugehmc.sampler.model import Batch, Model, point_spec
from gaugehmc.sampler.own_map import OwnMoves
from gaugehmc.sampler.warmup import MAX_TUNED_STEPS, Warmup
from manifolds.mass import Block, Mass, blocks, leaves
from manifolds.protocol import Failure
from manifolds.tracing import Array

_WINDOW_ENDS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
_SHORTEST_WINDOW = 8
_MOST_CHAINS = 128
_MOST_CORRELATED = 200
_LARGEST_LOG_STEP = math.log(1e12)
# With a mass, every scale is about 1, and no scheme takes a longer step than this.
_LONGEST_SCALED_STEP = 4.0
# In units of the widest standard deviation: near a quarter period, which decorrelates a Gaussian.
_LENGTH = 1.5
_FAILURE_RATE = 0.005
_CEILING_GAIN = 0.4
_STEPS_TO_A_WALL = 32
_STUCK = 0.2


@dataclass
class _State:
    """With the arrays, all that warm-up remembers."""

    planned: int
    done: int = 0
    log_step: float = math.log(0.25)
    mean_log_step: float = math.log(0.25)
    centre: float = math.log(0.25)
    softness: float = 0.05
    turns: int = 0
    error_sum: float = 0.0
    ceiling: float = _LARGEST_LOG_STEP
    length: float = 1.0
    shortening: float = 1.0
    window_draws: int = 0


def _asked_rank(model: Model, method: Method, moves: Moves) -> int | None:
    """1 or 2 for a diagonal or dense mass, 0 to choose, and None to tune none."""
    if method.mass is not None:
        return (
            {"diagonal": 1, "dense": 2}.get(method.mass) if isinstance(method.mass, str) else None
        )
    # A step size or length that is given refers to the space's own mass.
    is_scaled = (method.step_size if isinstance(method, NUTS) else method.length) is not None
    has_own = any(np.any(np.not_equal(x.space.mass, 1)) for x in leaves(model.manifold))
    is_own_map = isinstance(moves, OwnMoves) or not model.manifold.drift_info.exact
    return None if is_scaled or has_own or is_own_map else 0


class Adaptation:
    def __init__(self, model: Model, method: Method, moves: Moves, draws: int | None) -> None:
        self._method, self._spec, self._blocks = (
            method,
            point_spec(model.manifold),
            blocks(model.manifold),
        )
        self._space = model.manifold
        self.state = _State(model.default_warmup if draws is None else draws)
        self.arrays: dict[str, Array] = {}
        self._masses = method.masses
        if self._masses:
            self._masses.check_fits(model.manifold)
        rank = _asked_rank(model, method, moves)
        ranks = [(rank if rank and x.admits_matrix else int(x.is_flat)) for x in self._blocks]
        # One number for the whole space would only rescale the step.
        self._ranks = ranks if rank is not None and ranks != [0] else []
        self._may_correlate = rank == 0
        self._is_full = rank == 2 or self._spec.size <= _MOST_CORRELATED
        if rank == 2 and self._spec.size > masses.MAX_DENSE:
            raise InputError(f"a dense mass is limited to {masses.MAX_DENSE} numbers in a point")
        if isinstance(method, NUTS):
            self._given_step, self._jitter, self._finds_length = method.step_size, 0.0, False
        else:
            self._given_step = (
                method.length / method.steps if method.length and method.steps else None
            )
            free_jitter = model.default_jitter if method.length is None else 0.0
            self._jitter = free_jitter if method.jitter is None else method.jitter
            self._finds_length = method.length is None and method.steps is None
        self._window_ends, start = set(), 0
        for fraction in _WINDOW_ENDS:
            if (end := round(fraction * self.state.planned)) - start >= _SHORTEST_WINDOW:
                self._window_ends.add(start := end)

    @property
    def is_over(self) -> bool:
        return self.state.done >= self.state.planned

    @property
    def has_work(self) -> bool:
        return bool(self._ranks) or not self._given_step

    def restore(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        self.state, self.arrays = _State(**state), dict(arrays)
        if "mass 0" in arrays:
            self._masses = Masses(tuple(arrays[f"mass {i}"] for i in range(len(self._blocks))))

    def _length_and_steps(self, step: float) -> tuple[float, int]:
        method = self._method
        if isinstance(method, NUTS) or self._given_step:
            return (
                (step, 1) if isinstance(method, NUTS) else (method.length or 0.0, method.steps or 1)
            )
        wanted = method.length or self.state.length * self.state.shortening
        slack = 1e-12 if method.length else 0.3
        steps = method.steps or min(max(math.ceil(wanted / step - slack), 1), MAX_TUNED_STEPS)
        return steps * step, steps

    def _step(self, log_step: float) -> float:
        return self._given_step or math.exp(min(log_step, self.state.ceiling))

    def setting(self) -> Setting:
        """The next trajectory takes whole steps of the trial size, whatever length they make."""
        length, steps = self._length_and_steps(self._step(self.state.log_step))
        return Setting(length, steps, self._jitter, masses=self._masses)

    def tuned(self) -> Method:
        """The method for the kept draws."""
        method, step = self._method, self._step(self.state.mean_log_step)
        if isinstance(method, NUTS):
            return dataclasses.replace(method, step_size=step, mass=self._masses or "fixed")
        length, steps = self._length_and_steps(step)
        return dataclasses.replace(
            method,
            steps=steps,
            length=method.length or length,
            jitter=self._jitter,
            mass=self._masses or "fixed",
        )

    @np.errstate(all="ignore")
    def update(self, batch: Batch) -> None:
        """Learn from one transition of every chain."""
        state = self.state
        if not self._given_step:
            self._tune_step(batch)
        if (self._ranks or self._finds_length) and state.done < max(self._window_ends, default=0):
            self._accumulate("q", batch.draws)
            self._accumulate("force", batch.source.forces()[None])
            state.window_draws += 1
        state.done += 1
        if not self._given_step and (state.done in self._window_ends or self.is_over):
            self._free_stuck_chains(batch)
        if state.done in self._window_ends:
            self._end_window()

    def _tune_step(self, batch: Batch) -> None:
        """Nesterov's dual averaging, as Hoffman and Gelman use it."""
        state, method, outcome = self.state, self._method, batch.outcome
        unsolved = (outcome.failure > 0) & (outcome.failure < Failure.OTHER)
        if unsolved.any() and state.done >= min(self._window_ends, default=0):
            state.ceiling = min(state.ceiling, state.log_step, state.mean_log_step + 0.2)
        state.ceiling -= _CEILING_GAIN * (float(unsolved.mean()) - _FAILURE_RATE)
        # No step is short enough for a wall of the density, but a short trajectory may miss it.
        if self._finds_length and self.setting().steps > _STEPS_TO_A_WALL:
            state.shortening *= 1 - 0.2 * float(np.mean(np.isinf(outcome.delta_h) & ~unsolved))

        state.turns += 1
        self.arrays["accepted"] = (
            self.arrays.get("accepted", 0.0) + batch.stats["acceptance_rate"][0]
        )
        state.error_sum += float(np.mean(batch.stats["acceptance_rate"])) - method.target_acceptance
        gain = math.sqrt(state.turns) / (state.softness * (state.turns + 10))
        low, high = self._log_step_range()
        state.log_step = min(max(state.centre + gain * state.error_sum, low), high)
        # What a bound cuts off is forgotten, or the step would cling to that bound.
        state.error_sum = (state.log_step - state.centre) / gain
        state.mean_log_step += (state.log_step - state.mean_log_step) * state.turns**-0.75

    def _free_stuck_chains(self, batch: Batch) -> None:
        """One that began where the common step is unstable would never leave by itself."""
        rates = self.arrays.pop("accepted") / self.state.turns
        is_stuck = rates < _STUCK * np.median(rates)
        if is_stuck.any() and self.state.turns >= _SHORTEST_WINDOW:
            sources = np.arange(len(rates))
            sources[is_stuck] = np.flatnonzero(~is_stuck)[: is_stuck.sum()]
            batch.source.copy_from(sources)

    def _log_step_range(self) -> tuple[float, float]:
        method, state = self._method, self.state
        length, steps = (None, None) if isinstance(method, NUTS) else (method.length, method.steps)
        longest = length or self._space.diameter / 2 / (steps or 1)
        if "mass 0" in self.arrays:
            longest = length or _LONGEST_SCALED_STEP
        if self._finds_length and state.done >= min(self._window_ends, default=0):
            longest = min(longest, state.length)
        high = min(math.log(longest), _LARGEST_LOG_STEP, state.ceiling)
        return min(
            math.log(length / MAX_TUNED_STEPS) if length else -2 * _LARGEST_LOG_STEP, high
        ), high

    def _accumulate(self, name: str, points: Array) -> None:
        """Sums about each chain's first draw in the window, which keeps their digits."""
        arrays, values = self.arrays, self._spec.to_reals(points[0, :_MOST_CHAINS])
        if not self.state.window_draws:
            arrays |= {f"{name} origin": values, f"{name} sum": 0.0, f"{name} squares": 0.0}
        values = values - arrays[f"{name} origin"]
        arrays[f"{name} sum"] = arrays[f"{name} sum"] + values
        arrays[f"{name} squares"] = arrays[f"{name} squares"] + self._squares(values)

    def _squares(self, values: Array) -> Array:
        # A BLAS call would leave its threads spinning on the cores that the kernels need.
        return np.einsum("ci,cj->ij" if self._is_full else "ci,ci->i", values, values)

    def _covariance(self, name: str) -> Array:
        """Within chains, so that one which is stuck elsewhere does no harm."""
        _, total, squares = (
            on_host(self.arrays.pop(f"{name} {x}")) for x in ("origin", "sum", "squares")
        )
        count = self.state.window_draws
        return (squares - self._squares(total) / count) / ((count - 1) * len(total))

    def _end_window(self) -> None:
        state, had_mass = self.state, "mass 0" in self.arrays
        if state.window_draws:
            draws = state.window_draws * len(self.arrays["q sum"])
            of_q, of_force = self._covariance("q"), self._covariance("force")
            state.window_draws = 0
            if np.isfinite(of_q).all() and np.isfinite(of_force).all():
                self._learn(of_q, of_force, draws)
        is_rescaled = not had_mass and "mass 0" in self.arrays
        if self._ranks:
            state.ceiling += 1.0
        state.log_step = math.log(0.5) if is_rescaled else min(state.mean_log_step, state.ceiling)
        state.centre = state.mean_log_step = state.log_step
        state.turns, state.error_sum = 0, 0.0
        state.softness = 0.05 if state.done < 0.3 * state.planned else 0.2

    def _learn(self, of_q: Array, of_force: Array, draws: int) -> None:
        state = self.state
        if self._ranks:
            old = self._masses.arrays if self._masses else [np.ones(())] * len(self._blocks)
            trust = 2.0 if state.done > 0.3 * state.planned else 1e4
            triples = zip(self._blocks, self._ranks, old, strict=True)
            new = [self._mass(*triple, (of_q, of_force, trust), draws) for triple in triples]
            self._masses = Masses(tuple(new))
            self.arrays |= {f"mass {i}": mass for i, mass in enumerate(new)}
        if self._finds_length:
            found = self._blocks if self._masses else list(leaves(self._space))
            own = (
                self._masses.operators
                if self._masses
                else [Mass.of(np.asarray(x.space.mass, float)) for x in found]
            )
            pairs = zip(found, own, strict=True)
            if (scale := max(masses.widest_scale(*x, of_q, of_force, draws) for x in pairs)) > 0:
                # Chains that have not yet crossed their range show less than its width.
                state.length = _LENGTH * (max(scale, 1.0) if self._ranks else scale)

    def _mass(self, block: Block, rank: int, old: Array, seen: Any, draws: int) -> Array:
        size, rank = len(block.places), max(rank, old.ndim)
        may_gain = self._may_correlate and rank == 1 and self._is_full and 1 < size <= draws / 4
        inverse = masses.inverse_mass(block, rank, *seen)
        if may_gain and np.isfinite(inverse).all() and self.state.done > 0.07 * self.state.planned:
            dense = masses.inverse_mass(block, 2, *seen)
            # A dense mass shortens trajectories by this factor, and makes each step dearer.
            gain = np.sqrt(np.linalg.cond(dense / np.sqrt(np.outer(inverse, inverse))))
            inverse = dense if gain > 4 + size / 8 else inverse
        if inverse.ndim == 2:
            scales = np.sqrt(np.outer(np.diagonal(inverse), np.diagonal(inverse)))
            mass = np.linalg.inv(inverse / scales) / scales
            return (mass + mass.T) / 2
        if rank == 2:
            return old if old.ndim == 2 else np.eye(size) * old
        return np.where(np.isnan(inverse), old, 1 / inverse)


def warmup_for(
    model: Model, method: Method, moves: Moves, draws: int | None, forgiving: bool = True
) -> Adaptation | Warmup:
    if model.boundaries == "none":
        return Adaptation(model, method, moves, draws)
    assert not isinstance(method, NUTS)
    return Warmup(model, method, moves, draws, forgiving)
