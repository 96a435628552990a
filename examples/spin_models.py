"""The O(3) model and the SU(3) principal chiral model in two dimensions, each from one line."""

import numpy as np

import gaugehmc as gh
from manifolds import SU, Sphere

o3 = gh.FieldTheory((16, 16), Sphere(3), lambda s, t: -1.1 * s @ t)
chiral = gh.FieldTheory((8, 8), SU(3), lambda u, v: -1.2 * np.trace(u @ v.conj().T).real)

for theory in (o3, chiral):
    print(
        theory, "energy of a bond:", gh.sample(theory, draws=500, chains=4, seed=1).estimate("bond")
    )
