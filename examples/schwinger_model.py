"""Two-dimensional QED with one and two flavours, which suppress the topological charge."""

import gaugehmc as gh
from manifolds import U1

quarks = {flavours: gh.WilsonFermions(kappa=0.26, flavours=flavours) for flavours in (1, 2)}
measure = ["topological_charge", gh.Pion(quarks[2], every=5), gh.Condensate(quarks[2], every=5)]
for flavours in (0, 1, 2):
    theory = gh.GaugeTheory((12, 12), U1(), gh.Wilson(beta=2.0), fermions=quarks.get(flavours))
    run = gh.sample(theory, draws=150, warmup=40, chains=8, seed=1, measure=measure)
    print(f"{flavours} flavours")
    print("  plaquette ", run.estimate("plaquette"))
    print("  Q²        ", gh.estimate(run.charge**2))
    print("  condensate", run.estimate("chiral_condensate"))
    print("  pion mass ", run.estimate("pion_mass"))
