"""The flow scale of SU(3) at β = 5.96, where t₀/a² = 2.7854(62) on 24³×48 (arXiv:1006.4518)."""

import gaugehmc as gh
from manifolds import SU

theory = gh.GaugeTheory((16, 16, 16, 16), SU(3), gh.Wilson(beta=5.96))
flow = gh.Flow(time=3.4, tolerance=0.01, spacing=0.2, every=10)
run = gh.sample(theory, draws=240, warmup=100, seed=1, method=gh.HeatBath(), measure=flow)
print("t0/a² =", run.estimate("t0"))
print("w0/a  =", run.estimate("w0"))
print("topological charges:", run.measurements["flow_topological_charge"][0, :, -1].round(1))
