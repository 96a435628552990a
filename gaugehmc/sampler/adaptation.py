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

from gaugehmc.sampler.hmc import DIVERGENCE, Moves, Setting
from gaugehmc.sampler.methods import HMC, NUTS, Method
from gaugehmc.sampler.model import Batch, Model, point_spec
from gaugehmc.sampler.moments import Moments
from gaugehmc.sampler.own_map import OwnMoves
from gaugehmc.sampler.scaling import Scaling
from gaugehmc.sampler.warmup import MAX_TUNED_STEPS, Warmup
from manifolds.protocol import Failure
from manifolds.tracing import Array

_WINDOW_ENDS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
_SHORTEST_WINDOW = 8
_EXTRA_WINDOWS = 6
# If a scale has changed by more than this factor in the last window, the chains were still on
# their way.
_UNSETTLED = 2.5
_LARGEST_LOG_STEP = math.log(1e12)
# With a mass, every scale is about 1, and no scheme takes a longer step than this.
_LONGEST_SCALED_STEP = 4.0
# In units of the widest standard deviation: near a quarter period, which decorrelates a Gaussian.
_LENGTH = 1.5
_FAILURE_RATE = 0.005
_CEILING_GAIN = 0.4
_STEPS_TO_A_WALL = 8
_WALL_RATE = 0.25
_WALL_GAIN = 0.3
_STUCK = 0.2
# For each dimension, an excess of potential that no width of a mode is likely to make up for.
_FAR = 5.0
_REJECTION = 0.1
_LEAST_REJECTION = 0.03
# Fractions of warm-up: after the first a dense mass may be chosen, and after the second it is late.
_EARLY = 0.07
_LATE = 0.3


@dataclass
class _State:
    """With the arrays, all that warm-up remembers."""

    planned: int
    window_ends: list[int]
    extra_windows: int
    done: int = 0
    log_step: float = math.log(0.25)
    mean_log_step: float = math.log(0.25)
    centre: float = math.log(0.25)
    turns: int = 0
    error_sum: float = 0.0
    ceiling: float = _LARGEST_LOG_STEP
    length: float = 1.0
    shortening: float = 1.0
    rejection: float = _REJECTION
    moved: int = 0


def _window_ends(planned: int) -> list[int]:
    ends = [0]
    for fraction in _WINDOW_ENDS:
        if (end := round(fraction * planned)) - ends[-1] >= _SHORTEST_WINDOW:
            ends.append(end)
    return ends[1:]


class Adaptation:
    """With `draws=None`, it adds windows while the scales that it finds keep changing."""

    def __init__(self, model: Model, method: Method, moves: Moves, draws: int | None) -> None:
        self._method = method
        self._space = model.manifold
        self._nominal = planned = model.default_warmup if draws is None else draws
        self.state = _State(planned, _window_ends(planned), _EXTRA_WINDOWS if draws is None else 0)
        self.arrays: dict[str, Array] = {}
        self._is_own_map = isinstance(moves, OwnMoves)
        self._given_step = method.step_size
        self._length: float | None = None
        self._steps: int | None = None
        self._jitter = 0.0
        self._finds_length = False
        if isinstance(method, HMC):
            self._length, self._steps = method.length, method.steps
            if method.length and method.steps:
                self._given_step = method.length / method.steps
            free_jitter = model.default_jitter if method.length is None else 0.0
            self._jitter = free_jitter if method.jitter is None else method.jitter
            self._finds_length = method.length is None and method.steps is None
        # A step size or length that is given refers to the space's own mass.
        is_free = not (self._given_step or self._length or self._is_own_map)
        self._scaling = Scaling(self._space, method.mass, is_free, self.arrays)
        self._moments = Moments(
            self.arrays, point_spec(self._space).size, self._scaling.sees_correlations
        )

    @property
    def is_over(self) -> bool:
        return self.state.done >= self.state.planned

    @property
    def has_work(self) -> bool:
        return self._scaling.tunes_mass or self._finds_length or not self._given_step

    def restore(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        self.state = _State(**state)
        self.arrays |= arrays
        self._scaling.restore()

    def _with_step(self, log_step: float, is_trial: bool) -> Method:
        method, state = self._method, self.state
        step = self._given_step or math.exp(min(log_step, state.ceiling))
        mass = self._scaling.masses or "fixed"
        if isinstance(method, NUTS):
            return dataclasses.replace(method, step_size=step, mass=mass)
        wanted = self._length or min(state.length * state.shortening, MAX_TUNED_STEPS * step)
        if method.step_size or (self._finds_length and not self._is_own_map):
            return dataclasses.replace(
                method, step_size=step, length=wanted, jitter=self._jitter, mass=mass
            )
        steps = self._steps or min(max(math.ceil(wanted / step - 1e-12), 1), MAX_TUNED_STEPS)
        # A trial takes whole steps of its size, whatever length they make.
        is_whole = not self._length or (is_trial and not self._given_step)
        length = steps * step if is_whole else self._length
        return dataclasses.replace(
            method, steps=steps, length=length, jitter=self._jitter, mass=mass
        )

    def setting(self) -> Setting:
        setting = self._with_step(self.state.log_step, is_trial=True).setting()
        # On a steep slope, an end that reaches further would always be seen to turn.
        return setting._replace(reach=0.0) if self._is_in_a_window else setting

    def tuned(self) -> Method:
        """The method for the kept draws."""
        return self._with_step(self.state.mean_log_step, is_trial=False)

    @np.errstate(all="ignore")
    def update(self, batch: Batch) -> None:
        """Learn from one transition of every chain."""
        state = self.state
        if not self._given_step:
            self._tune_step(batch)
        if self.has_work and self._is_in_a_window:
            reals = point_spec(self._space).to_reals
            self._moments.add(
                reals(batch.draws[0]), reals(batch.source.forces()), self._scaling.root_mass
            )
        state.done += 1
        if not self._given_step and (state.done in state.window_ends or self.is_over):
            self._fetch_strays(batch)
        if self.has_work and state.done in state.window_ends:
            self._end_window()

    @property
    def _has_seen_a_window(self) -> bool:
        return self.state.done >= min(self.state.window_ends, default=0)

    @property
    def _is_in_a_window(self) -> bool:
        return self.state.done < max(self.state.window_ends, default=0)

    @property
    def _is_late(self) -> bool:
        return self.state.done > _LATE * self._nominal

    def _tune_step(self, batch: Batch) -> None:
        """Nesterov's dual averaging, as Hoffman and Gelman use it."""
        state, outcome = self.state, batch.outcome
        rates = batch.stats["acceptance_rate"][0]
        unsolved = (outcome.failure > 0) & (outcome.failure < Failure.OTHER)
        if unsolved.any() and self._has_seen_a_window:
            state.ceiling = min(state.ceiling, state.log_step, state.mean_log_step + 0.2)
        state.ceiling -= _CEILING_GAIN * (float(unsolved.mean()) - _FAILURE_RATE)

        state.turns += 1
        self.arrays["accepted"] = self.arrays.get("accepted", 0.0) + rates
        self._heed_divergences(batch)
        errors = rates - (self._method.target_acceptance or 1 - state.rejection)
        # No step is short enough for a wall of the density, but a short trajectory may miss it.
        if self._finds_length and self._has_seen_a_window:
            walls = np.isinf(outcome.delta_h) & ~unsolved
            growth = math.exp(_WALL_GAIN * (_WALL_RATE - float(walls.mean())))
            state.shortening = min(max(state.shortening * growth, 1e-12), 1.0)
            if outcome.length.max() > _STEPS_TO_A_WALL * math.exp(state.log_step):
                errors = np.where(walls, 0.0, errors)
        state.error_sum += float(errors.mean())
        softness = 0.2 if state.done - state.turns > _LATE * self._nominal else 0.05
        gain = math.sqrt(state.turns) / (softness * (state.turns + 10))
        low, high = self._log_step_range()
        state.log_step = min(max(state.centre + gain * state.error_sum, low), high)
        # What a bound cuts off is forgotten, or the step would cling to that bound.
        state.error_sum = (state.log_step - state.centre) / gain
        state.mean_log_step += (state.log_step - state.mean_log_step) * state.turns**-0.75

    def _heed_divergences(self, batch: Batch) -> None:
        """Aim higher for each that a step of the usual size meets, unless it met a wall."""
        state, stats, delta_h = self.state, batch.stats, batch.outcome.delta_h
        is_usual = state.turns > _SHORTEST_WINDOW and state.log_step < state.mean_log_step + 0.1
        if self._is_late and is_usual:
            divergent = stats.get("divergent", delta_h > DIVERGENCE)
            walls = stats.get("non_finite", np.isinf(delta_h))
            rate = float(np.mean(np.logical_and(divergent, np.logical_not(walls))))
            state.rejection = max(state.rejection * math.exp(-2 * rate), _LEAST_REJECTION)

    def _fetch_strays(self, batch: Batch) -> None:
        """Chains that the common step and mass would never bring back by themselves.

        One that is stuck where the density is high may have found a narrow mode, and must show it.
        """
        rates = self.arrays.pop("accepted") / self.state.turns
        potential = batch.potential[0]
        is_stuck = (rates < _STUCK * np.median(rates)) & (potential > np.median(potential))
        highest = np.quantile(potential, 0.25, method="lower") + _FAR * (5 + self._space.dimension)
        is_stray = is_stuck | (potential > highest)
        if is_stray.any() and self.state.turns >= _SHORTEST_WINDOW:
            sources = np.arange(len(rates))
            sources[is_stray] = np.resize(np.flatnonzero(~is_stray), is_stray.sum())
            batch.source.copy_from(sources)
            self.state.moved += int(is_stray.sum())

    def _log_step_range(self) -> tuple[float, float]:
        length, state = self._length, self.state
        longest = length or self._space.diameter / 2 / (self._steps or 1)
        if self._scaling.is_tuned:
            longest = length or _LONGEST_SCALED_STEP
        # A longer step would gain nothing, and on a compact space might wrap around it.
        if not (length or self._steps) and self._has_seen_a_window:
            longest = min(longest, state.length * state.shortening * (1 + self._jitter))
        high = min(math.log(longest), _LARGEST_LOG_STEP, state.ceiling)
        low = math.log(length / MAX_TUNED_STEPS) if length else -2 * _LARGEST_LOG_STEP
        return min(low, high), high

    def _end_window(self) -> None:
        state, scaling = self.state, self._scaling
        was_tuned = scaling.is_tuned
        reach = state.length / scaling.root_mass
        spread = self._moments.close(scaling.root_mass)
        if np.isfinite(spread.of_q).all() and np.isfinite(spread.of_force).all():
            scaling.learn(spread, self._is_late, may_correlate=state.done > _EARLY * self._nominal)
            state.length = _LENGTH * scaling.widest_scale(spread) or state.length
        change = np.abs(np.log(state.length / scaling.root_mass / reach)).max()
        if change > math.log(_UNSETTLED):
            state.shortening, state.rejection = 1.0, _REJECTION
            if state.extra_windows and state.done == state.window_ends[-1]:
                window = state.done - state.window_ends[-2]
                state.window_ends.append(state.done + window)
                state.planned += window
                state.extra_windows -= 1
        if scaling.tunes_mass:
            state.ceiling += 1.0
        is_rescaled = scaling.is_tuned and not was_tuned
        state.log_step = math.log(0.5) if is_rescaled else min(state.mean_log_step, state.ceiling)
        state.centre = state.mean_log_step = state.log_step
        state.turns, state.error_sum = 0, 0.0


def warmup_for(
    model: Model, method: Method, moves: Moves, draws: int | None, forgiving: bool = True
) -> Adaptation | Warmup:
    if model.boundaries == "none":
        return Adaptation(model, method, moves, draws)
    assert not isinstance(method, NUTS)
    return Warmup(model, method, moves, draws, forgiving)
