"""Observables, actions, forces and flows of files from other programs, against those programs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import gaugehmc as gh
from manifolds import SU

DATA = Path(os.environ.get("GAUGEHMC_TEST_DATA", "nowhere"))
pytestmark = pytest.mark.skipif("GAUGEHMC_TEST_DATA" not in os.environ, reason="needs the files")
EXPECTED = json.loads((DATA / "expected.json").read_text()) if DATA.is_dir() else {}


def tolerance(name, value):
    """That of the file's precision, or of the digits that the other program printed."""
    return max(1e-6 if "f32" in name else 1e-12, 10.0 ** -len(repr(value).split(".")[1]))


@pytest.mark.parametrize("name", EXPECTED)
def test_observables_and_wilson_flow(name, command):
    expected = EXPECTED[name]
    options = ["--shape", "4x4x4x4", "--group", "su2"] if name.startswith("bare") else []
    if "flow" in expected:
        options += ["--flow-time", "1", "--flow-step", "0.01"]
    found = json.loads(command("measure", str(DATA / name), "--json", *options)[1])
    assert found["shape"] == expected["shape"]
    along_flow = {row["t"]: row for row in found.get("flow", [])}
    assert len(along_flow) in (0, 101)
    for ours, theirs in [
        (found, expected),
        *((along_flow[x["t"]], x) for x in expected.get("flow", [])),
    ]:
        for key in theirs.keys() - {"shape", "t", "flow", "beta", "action", "force_norm2"}:
            limit = tolerance(name, float(np.ravel(theirs[key])[0]))
            assert ours[key] == pytest.approx(theirs[key], abs=limit), key


@pytest.mark.parametrize("kind", ["Wilson", "Symanzik", "Iwasaki", "DBW2"])
def test_actions_and_forces_of_openqcd(kind):
    expected, field = EXPECTED["openqcd_A.cnfg"], gh.read_gauge(DATA / "openqcd_A.cnfg")
    action, force = gh.action_and_force(field, getattr(gh, kind)(expected["beta"]))
    assert action == pytest.approx(expected["action"][kind.lower()], rel=1e-12)
    norm = 2 * np.vdot(force, force).real
    assert norm == pytest.approx(expected["force_norm2"][kind.lower()], rel=1e-12)


def test_the_symanzik_flow_of_milc():
    field = gh.read_gauge(DATA / "milc_f32be_4x4x4x8.lat")
    names = ("energy_clover_temporal", "energy_clover_spatial", "topological_charge")
    for expected in (
        (1.05787, 1.03094, 0.0955429),
        (0.117361, 0.0927153, 0.00433563),
        (0.0419343, 0.0274275, 0.000108379),
    ):
        assert list(gh.measure(field, *names).values()) == pytest.approx(
            expected, rel=5e-6, abs=1e-7
        )
        field = gh.smear(field, gh.Flow(0.5, step=0.1, action="symanzik"))


def test_the_open_boundaries_of_openqcd():
    field = gh.read_gauge(DATA / "openqcd_open_8x8x8x8.cnfg")
    found = gh.measure(field, "energy_clover", "topological_charge")
    assert field.boundary == "open"
    assert found["energy_clover"] * 6 * 8**3 == pytest.approx(3667.4332869487243, rel=1e-12)
    assert found["topological_charge"] == pytest.approx(-0.32066549926534210, abs=1e-12)


def test_a_chain_starts_from_32_bit_links_that_are_back_on_the_group():
    theory = gh.GaugeTheory((4, 4, 4, 8), SU(3), gh.Wilson(6.0))
    start = DATA / "grid_A.3x3_f32.nersc"
    stuck = gh.HMC(steps=1, length=1e200)
    links = gh.sample(theory, draws=1, warmup=0, init=start, method=stuck).final[0]
    assert SU(3).distance(links).max() < 1e-14
    assert 1e-9 < np.abs(links - gh.read_gauge(start).links).max() < 1e-6
