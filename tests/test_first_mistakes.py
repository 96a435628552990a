"""What a new user gets wrong is named, with what to write in its place."""

import numpy as np
import pytest

import gaugehmc as gh
from manifolds import U1, Euclidean, Manifold


def test_a_space_that_is_looked_for_in_gaugehmc_is_pointed_to():
    with pytest.raises(AttributeError, match="from manifolds import SU"):
        _ = gh.SU
    with pytest.raises(AttributeError, match=r"no attribute 'nothing'$"):
        _ = gh.nothing


def test_the_estimate_of_an_array_gives_code_for_one_entry():
    theory, loops = gh.GaugeTheory((4, 4), U1(), gh.Wilson(1.0)), gh.WilsonLoops(2, 2)
    run = gh.sample(theory, draws=20, warmup=10, seed=1, measure=loops)
    with pytest.raises(gh.InputError, match="as in ") as error:
        run.estimate("wilson_loops")
    advised = eval(str(error.value).partition("as in ")[2], {"gh": gh, "run": run})
    assert advised == run.estimate("wilson_loop_2x2")


def test_an_unknown_name_does_not_list_every_coordinate():
    target = gh.Target(Euclidean(500), value_and_grad=lambda q: ((q * q).sum(axis=1) / 2, q))
    run = gh.sample(target, draws=2, warmup=0, seed=1, method=gh.HMC(steps=1, length=0.1))
    with pytest.raises(gh.InputError, match=r"choose from potential, .* and \d+ more$") as error:
        run.estimate("x")
    assert len(str(error.value)) < 500


class Ball(Manifold):
    def __init__(self, radius):
        self.radius, self.table, self._cache = radius, np.zeros(100), 0


def test_a_users_manifold_is_named_by_its_class_and_its_short_settings():
    assert repr(Ball(2.0)) == "Ball(radius=2.0)"
