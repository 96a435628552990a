"""The four carbon atoms of butane, with bonds of fixed length: how often is the chain trans?

Very stiff springs give the conditional measure. In it the bonds' directions are independent apart
from the potential, so one integral over the dihedral angle gives the exact answer.
"""

import numpy as np

import gaugehmc as gh
from manifolds import Implicit

# In Å and kT. The first atom is held at the origin.
BOND, STIFFNESS, ANGLE = 1.53, 60.0, np.radians(112)


def bonds(atoms):
    return np.stack([atoms[0], atoms[1] - atoms[0], atoms[2] - atoms[1]]) / BOND


def cos_dihedral(atoms):
    a, b, c = bonds(atoms)
    first, second = np.cross(a, b), np.cross(b, c)
    return first @ second / np.sqrt((first @ first) * (second @ second))


def torsion(cosine):
    """Least at trans, where the cosine is -1, and with two gauche wells."""
    return 0.8 * (1 + cosine) + 1.5 * (1 + 4 * cosine**3 - 3 * cosine)


def potential(atoms):
    a, b, c = bonds(atoms)
    bending = (a @ b + np.cos(ANGLE)) ** 2 + (b @ c + np.cos(ANGLE)) ** 2
    return STIFFNESS * bending / 2 + torsion(cos_dihedral(atoms))


zigzag = [[1.3, 0.8, 0.0], [2.6, 0.0, 0.0], [3.9, 0.8, 0.1]]
molecule = Implicit(lambda x: np.sum(bonds(x) ** 2, axis=1) - 1, zigzag, measure="conditional")
trans = {"trans": lambda atoms: cos_dihedral(atoms) < -0.5}
run = gh.sample(gh.Target(molecule, potential), draws=4000, chains=8, seed=1, observables=trans)

cosines = np.cos((np.arange(3000) + 0.5) * np.pi / 3000)
exact = np.average(cosines < -0.5, weights=np.exp(-torsion(cosines)))
print(f"trans: {run.estimate('trans')}; exactly {exact:.4f}")
print(*(f"warning: {text}" for text in run.warnings), sep="\n")
