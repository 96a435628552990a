"""Transitions of a small lattice that need no Python: the device also makes the accept test.

They are those of `hmc.transition`, bit for bit.
"""

from __future__ import annotations

import numpy as np

from gaugehmc.jit import At, Codec, Field, Row, Stencil, sums
from gaugehmc.jit.device import Replay
from gaugehmc.lattice.system import LatticeSystem
from gaugehmc.lattice.totals import Totals, change_of_action
from gaugehmc.sampler.hmc import Outcome, Setting, State, attempt, draw_luck, metropolis
from gaugehmc.sampler.model import Request
from gaugehmc.sampler.randomness import Stream
from manifolds.protocol import Drift
from manifolds.tracing import Array, choose

BATCH_SIZE = 20
_TURNS = 25 * BATCH_SIZE
# On a larger field, copying an accepted proposal costs more than Python does.
_MOST_NUMBERS = 2**23
# One kernel adds up a prime number of blocks.
_LONGEST_BOX = 256


def is_worth_recording(system: LatticeSystem) -> bool:
    """Ranks would each choose the size of a batch by their own clock."""
    layout, is_alone = system.grid.layout, system.grid.domain.ranks.size == 1
    is_small = layout.slots * system.proposal.numbers <= _MOST_NUMBERS
    return system.only_launches and is_alone and is_small and max(layout.box[1:]) <= _LONGEST_BOX


def _limbs(numbers: Array) -> Array:
    return numbers.reshape(*numbers.shape[:-1], -1, sums.LIMBS)


def shift(record: Array) -> Array:
    return record


class RecordedTransitions:
    """Each chain has a log of its latest transitions: ΔH, the answer, and the potential's limbs."""

    def __init__(
        self, system: LatticeSystem, request: Request, setting: Setting, state: State
    ) -> None:
        self._system, self._request, self._setting, self._state = system, request, setting, state
        self._ends = np.cumsum([totals.limbs.shape[1] for totals in state.potential])
        grid, chains = system.per_chain.grid, request.chains
        potential = np.hstack([totals.limbs for totals in state.potential]).reshape(chains, -1)
        record = np.hstack([np.zeros((chains, 2)), potential]).T
        self._log = grid.field(Codec(len(record)), BATCH_SIZE)
        system.per_chain.write(self._log, np.tile(record, (BATCH_SIZE, 1)))
        rows = [Row([At("log", i + 1)], [At("log", i)]) for i in range(BATCH_SIZE - 1)]
        self._shift = grid.sweep(Stencil(shift, rows))
        self._sums = [f"sum {i}" for i in range(len(state.potential) + 2)]
        latest = At("log", BATCH_SIZE - 1)
        row = Row([latest, At("positions"), *map(At, self._sums)], [latest, At("accepted")])
        self._test = grid.sweep(Stencil(self._accept_test, [row]))
        self._numbers = range(0)
        self._replay: Replay

    def _parts(self, record: Array) -> list[Array]:
        """The limbs of each of the potential's totals."""
        return np.split(_limbs(record[..., 2:]), self._ends[:-1], axis=-2)

    def _accept_test(self, record: Array, position: Array, *args: Array) -> tuple[Array, Array]:
        kinetic, *after, seed, trajectory, allowance = args
        change = change_of_action([*self._parts(record), kinetic], after)
        luck = draw_luck(Stream(seed, position[..., 0], trajectory))
        delta_h, accepted = metropolis(change, Drift(None, None), luck.log_uniform, allowance)
        new = np.concatenate(after[:-1], axis=-2).reshape(record[..., 2:].shape)
        answer = np.stack([delta_h, accepted * 1.0], axis=-1)
        potential = choose(accepted, new, record[..., 2:])
        return np.concatenate([answer, potential], axis=-1), answer[..., 1:]

    def _total(self, totals: Totals) -> Field:
        """On the device, so that the host no longer waits for it."""
        by_site, totals.by_site = totals.by_site, None
        assert by_site
        return self._system.per_chain.limb_total(by_site)

    def _launch(self, trajectory: Array, length: Array) -> None:
        system, request, setting = self._system, self._request, self._setting
        stream = Stream(request.seed, None, trajectory)
        old, new, before, after, _ = attempt(
            system, request.moves, setting, self._state, stream, length
        )
        totals = map(self._total, [*before[1], *after[0], *after[1]])
        fields = dict(zip(self._sums, totals, strict=True))
        fields |= {"positions": system.per_chain.grid.positions, "accepted": system.accepted}
        self._shift(log=self._log)
        self._test(request.seed, trajectory, float(setting.allowance), log=self._log, **fields)
        system.select_momenta(new)
        system.select_points(new, old)

    def _record_from(self, first: int) -> None:
        self._numbers, numbers = range(first, first + _TURNS), first + np.arange(_TURNS)
        stretches = draw_luck(Stream(self._request.seed, 0, numbers)).stretch
        self._lengths = self._setting.length_for(stretches)
        self._replay = self._system.grid.device.recorded(self._launch, numbers, self._lengths)

    def advance(self, first: int, count: int) -> tuple[Outcome, list[Totals]]:
        """With the potential after each. All have the first axes (trajectory, chain)."""
        if first not in self._numbers or first + count - 1 not in self._numbers:
            self._record_from(first)
        turn, chains = first - self._numbers.start, self._request.chains
        self._replay(count, turn)
        log = self._system.per_chain.read(self._log).reshape(BATCH_SIZE, -1, chains)
        records, none = log[-count:].swapaxes(1, 2), np.zeros((count, chains))
        lengths = none + self._lengths[turn : turn + count, None]
        outcome = Outcome(records[..., 0], records[..., 1] > 0, none, none, none, lengths)
        parts = zip(self._state.potential, self._parts(records), strict=True)
        return outcome, [Totals(totals.divisors, limbs) for totals, limbs in parts]
