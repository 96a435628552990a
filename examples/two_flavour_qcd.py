"""Two flavours of Wilson quarks on a small lattice, and the mass of their pion."""

import gaugehmc as gh
from manifolds import SU

quarks = gh.WilsonFermions(kappa=0.15)
theory = gh.GaugeTheory((4, 4, 4, 16), SU(3), gh.Wilson(beta=5.4), fermions=quarks)
pion = gh.Pion(source="wall", sources=2, every=4)
run = gh.sample(theory, draws=200, warmup=80, thermalise=20, seed=1, measure=pion)
print("plaquette", run.estimate("plaquette"))
for t, mass in enumerate(run.effective_mass()):
    print(f"effective mass at t = {t + 0.5}: {mass}")
print("a·m_π =", run.estimate("pion_mass"))
