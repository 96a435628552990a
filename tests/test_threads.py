import time

import numpy as np
import pytest

from gaugehmc.jit import At, Codec, Grid, Row, Stencil, cpu
from gaugehmc.jit.cpu import Cpu


@pytest.fixture(autouse=True)
def share_everything(monkeypatch):
    monkeypatch.setattr(cpu, "_WORK_TO_WAKE_A_THREAD", 1)
    monkeypatch.setattr(cpu, "_WORK_TO_SHARE_A_LAUNCH", 0)
    monkeypatch.setattr(cpu, "_WORK_PER_PIECE", 1)


def ring(device, sites):
    """Two fields, and a sweep that needs the whole of the one before."""
    grid = Grid(device, 1, (sites,))
    step = grid.sweep(Stencil(lambda x: x + 1, [Row([At("old", 0, (5,))], [At("new")])]))
    return grid, step, grid.field(Codec(1)), grid.field(Codec(1))


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_each_launch_is_done_once_and_before_the_next_whoever_is_late(threads, rng):
    device = Cpu(threads, lanes=2)
    rings = {sites: ring(device, sites) for sites in (6, 200)}
    counts = dict.fromkeys(rings, 0)
    for turn in range(150):
        sites, pairs = rng.choice(list(rings)), rng.integers(1, 20)
        _, step, a, b = rings[sites]
        for _ in range(pairs):
            step(old=a, new=b)
            step(old=b, new=a)
        device.flush()
        counts[sites] += 2 * pairs
        np.testing.assert_array_equal(a.array, counts[sites])
        # Long enough for the threads to fall asleep.
        time.sleep(0.01 * (turn % 30 == 0))
    assert len(device._team._jobs) <= threads


def test_threads_go_to_sleep_when_no_work_comes():
    device = Cpu(4)
    _, step, a, b = ring(device, 4096)
    step(old=a, new=b)
    device.flush()
    device._team._others.shutdown(wait=True)
    assert device._team._asleep == {1, 2, 3}
