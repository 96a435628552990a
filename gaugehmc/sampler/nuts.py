"""The No-U-Turn sampler, with multinomial choice among the states of a trajectory.

The trajectory doubles, at one end or the other, until its ends approach each other, or those of one
of its aligned halves, quarters and so on. A new half that holds such a turn or a failed step is
discarded whole, so every state that is kept would have built the same trajectory. Points go through
the same loops side by side, and one that has stopped only waits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.sampler.hmc import DIVERGENCE, Outcome, Setting, State
from gaugehmc.sampler.integrator import integrate
from gaugehmc.sampler.model import point_spec
from gaugehmc.sampler.point_system import PointSystem, total
from gaugehmc.sampler.randomness import Purpose, Stream
from gaugehmc.sampler.schemes import Schedule
from manifolds.protocol import Drift
from manifolds.tracing import Array, Spec, blank_rows, choose, repeat, repeat_while_any

_LARGEST_LOG_WEIGHT = 600.0


class _Edge(NamedTuple):
    """An end of the trajectory, with its momentum pointing outwards."""

    q: Array
    p: Array
    gradients: tuple[Array, ...]
    log_jacobian: Array


class _Choice(NamedTuple):
    q: Array
    potential: Array
    delta_h: Array
    log_jacobian: Array


class _Tally(NamedTuple):
    steps: Array = 0.0
    acceptance: Array = 0.0
    iterations: Array = 0.0
    failure: Array = 0.0
    divergent: Array = False
    non_finite: Array = False


class _Half(NamedTuple):
    """New states at one end, as they are added."""

    is_sound: Array
    edge: _Edge
    choice: _Choice
    weight: Array
    tally: _Tally
    first_ends: Any


class _Tree(NamedTuple):
    is_growing: Array
    edge: _Edge
    other_edge: _Edge
    choice: _Choice
    weight: Array
    tally: _Tally
    depth: Array
    has_moved: Array


class _Remembering:
    """A system that takes each term's value and gradient at a point only once."""

    def __init__(self, system: PointSystem, q: Array, gradients: Sequence[Array] = ()) -> None:
        self._system = system
        self.drift, self.displace = system.drift, system.displace
        self._known = {i: (q, None, gradient) for i, gradient in enumerate(gradients)}

    def _at(self, q: Array, term: int) -> tuple[Array, Array]:
        if term not in self._known or self._known[term][0] is not q:
            self._known[term] = (q, *self._system.terms[term].value_and_gradient(q))
        return self._known[term][1:]

    def kick(self, q: Array, p: Array, terms: Sequence[int], dt: Array) -> Array:
        return p + dt * self._system.manifold.force(q, total(self._at(q, i)[1] for i in terms))

    def potential_and_gradients(self, q: Array) -> tuple[Array, tuple[Array, ...]]:
        terms = range(len(self._system.terms))
        values, gradients = zip(*(self._at(q, i) for i in terms), strict=True)
        return self._system.unless_infinite(q, sum(values)), gradients


def _ones(number: Array, bits: int) -> Array:
    """How many binary digits of a number up to 2^bits are 1."""
    return sum((number >> bit) & 1 for bit in range(bits + 1))


def _has_turned(one: Array, other: Array) -> Array:
    """Whether either of two ends, each a position and an outward heading, nears the other."""
    gap = one[..., 0, :] - other[..., 0, :]
    one_recedes = np.sum(gap * one[..., 1, :], axis=-1) > 0
    other_recedes = np.sum(gap * other[..., 1, :], axis=-1) < 0
    return ~(one_recedes & other_recedes)


class _Trajectory:
    def __init__(
        self, system: PointSystem, moves: Schedule, max_depth: int, setting: Setting, stream: Stream
    ) -> None:
        self._system, self._moves, self._max_depth = system, moves, max_depth
        self._dt = setting.length
        self._reach = setting.reach * setting.length
        self._stream = stream
        self._spec = point_spec(system.manifold)

    def _end(self, edge: _Edge, sign: int = 1) -> Array:
        """The position and heading a little beyond an edge, or with sign -1 a little behind it."""
        manifold, q, reach = self._system.manifold, edge.q, self._reach
        position = q + (sign * reach) * manifold.velocity(q, edge.p)
        p = sign * edge.p + reach * manifold.force(q, total(edge.gradients))
        heading = manifold.heading(position, manifold.tangent(position, p))
        return np.stack([self._spec.to_reals(position), self._spec.to_reals(heading)], axis=-2)

    def _add_state(self, n: Array, half: _Half, size: Array, energy: Array) -> _Half:
        edge = half.edge
        system = _Remembering(self._system, edge.q, edge.gradients)
        moved: Drift = integrate(system, self._moves, edge.q, edge.p, self._dt, 1)
        potential, gradients = system.potential_and_gradients(moved.q)
        edge = _Edge(moved.q, moved.p, gradients, edge.log_jacobian + moved.log_jacobian)
        delta_h = potential + self._system.kinetic_energy(moved.q, moved.p) - energy
        surprise = delta_h - edge.log_jacobian
        is_solved = np.equal(moved.failure, 0)
        is_finite = np.isfinite(surprise)
        is_sound = is_finite & (surprise < DIVERGENCE) & is_solved
        weight = np.where(is_sound, np.exp(np.minimum(-surprise, _LARGEST_LOG_WEIGHT)), 0.0)
        whole = half.weight + weight
        is_chosen = self._stream.uniform(Purpose.STATE, size + n) * whole < weight
        choice = choose(
            is_chosen, _Choice(moved.q, potential, delta_h, edge.log_jacobian), half.choice
        )

        tally = _Tally(
            steps=half.tally.steps + 1,
            acceptance=half.tally.acceptance + np.minimum(weight, 1.0),
            iterations=half.tally.iterations + moved.iterations,
            failure=moved.failure * 1.0,
            divergent=~is_sound & is_solved,
            non_finite=~is_finite & is_solved,
        )

        # State n ends a run of 2ˡ states for each of its trailing ones. The first state of that run
        # has l fewer ones, and is the latest that had so many.
        ones = _ones(n, self._max_depth)
        first_ends = half.first_ends.set(ones, self._end(edge, -1))
        last_end = self._end(edge)
        is_sound = repeat(
            ones + 1 - _ones(n + 1, self._max_depth),
            lambda i, so_far: so_far & ~_has_turned(last_end, first_ends[ones - 1 - i]),
            is_sound & half.is_sound,
        )
        return _Half(
            is_sound, edge, choice, whole, choose(half.is_sound, tally, half.tally), first_ends
        )

    def _double(self, depth: Array, tree: _Tree, energy: Array) -> _Tree:
        side, luck = self._stream.uniforms(Purpose.DOUBLING, depth)
        edges = (tree.edge, tree.other_edge)
        edge, other_edge = choose(side < 0.5, edges, edges[::-1])
        first_ends = blank_rows(self._max_depth + 1, Spec((2, self._spec.size)))
        size = 1 << depth
        half = repeat_while_any(
            size,
            lambda n, half: self._add_state(n, half, size, energy),
            _Half(tree.is_growing, edge, tree.choice, 0.0, tree.tally, first_ends),
        )
        # Favouring the new half moves the chain further, and keeps the distribution.
        is_chosen = half.is_sound & (luck * tree.weight < half.weight)
        return _Tree(
            is_growing=half.is_sound & ~_has_turned(self._end(half.edge), self._end(other_edge)),
            edge=half.edge,
            other_edge=other_edge,
            choice=choose(is_chosen, half.choice, tree.choice),
            weight=tree.weight + half.weight,
            tally=half.tally,
            depth=tree.depth + tree.is_growing,
            has_moved=tree.has_moved | is_chosen,
        )

    def transition(self, q: Array) -> tuple[State, Outcome, dict[str, Array]]:
        system = self._system
        p = system.refresh(q, self._stream)
        potential, gradients = _Remembering(system, q).potential_and_gradients(q)
        energy = potential + system.kinetic_energy(q, p)
        start = _Tree(
            edge=_Edge(q, p, gradients, 0.0),
            other_edge=_Edge(q, -p, gradients, 0.0),
            choice=_Choice(q, potential, 0.0, 0.0),
            weight=1.0,
            tally=_Tally(),
            depth=0.0,
            is_growing=np.ones_like(energy, dtype=bool),
            has_moved=np.zeros_like(energy, dtype=bool),
        )
        tree = repeat_while_any(self._max_depth, lambda i, x: self._double(i, x, energy), start)
        choice, tally = tree.choice, tree.tally
        outcome = Outcome(
            delta_h=choice.delta_h,
            accepted=tree.has_moved,
            failure=tally.failure,
            log_jacobian=choice.log_jacobian,
            iterations=tally.iterations,
            length=tally.steps * self._dt,
        )
        stats = {
            "energy": energy + choice.delta_h,
            "acceptance_rate": tally.acceptance / tally.steps,
            "divergent": tally.divergent,
            "non_finite": tally.non_finite,
            "force_evaluations": tally.steps * self._moves.forces_per_step + 1,
            "tree_depth": tree.depth,
            "reached_max_depth": tree.is_growing,
        }
        end = choose(tree.has_moved, system.finish(Drift(choice.q, p)).q, q)
        return State(end, choice.potential), outcome, stats


def transition(
    system: PointSystem, moves: Schedule, max_depth: int, setting: Setting, q: Array, stream: Stream
) -> tuple[State, Outcome, dict[str, Array]]:
    return _Trajectory(system, moves, max_depth, setting, stream).transition(q)
