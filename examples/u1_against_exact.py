"""Two-dimensional U(1), 32 chains at once, against the exact plaquette I₁(β)/I₀(β)."""

from scipy.special import iv

import gaugehmc as gh
from manifolds import U1

for beta in (0.5, 1.0, 2.0):
    theory = gh.GaugeTheory((16, 16), U1(), gh.Wilson(beta))
    plaquette = gh.sample(theory, draws=300, chains=32, seed=1).estimate("plaquette")
    print(f"beta {beta}: {plaquette}, exact {iv(1, beta) / iv(0, beta):.5f}")
