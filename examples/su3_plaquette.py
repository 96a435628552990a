"""SU(3) on 6⁴ at β = 6.0, with the Polyakov loop as an observable of one's own."""

import functools

import numpy as np

import gaugehmc as gh
from manifolds import SU


def polyakov_modulus(links):
    time_links = np.moveaxis(links[:, :, :, :, 3], 3, 0)
    lines = functools.reduce(np.matmul, time_links)
    return abs(np.trace(lines, axis1=-2, axis2=-1).mean()) / 3


theory = gh.GaugeTheory((6, 6, 6, 6), SU(3), gh.Wilson(beta=6.0))
print(gh.sample(theory, draws=1000, seed=1, observables={"polyakov": polyakov_modulus}))
