import json
import signal
import subprocess
import sys

import pytest
from conftest import has_gpu
from hypothesis import given
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.cli import main, runfile

SMALL = """seed = 4

[lattice]
shape = [4, 6]
group = "SU(3)"
start = "hot"

[action]
kind = "wilson"
beta = 6.0

[hmc]
trajectories = 40
warmup = 20
integrator = "force-gradient"
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """arguments ↦ (status, output, errors), in an empty directory that holds small.toml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(SMALL)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gaugehmc", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_run_shows_progress_and_summary_repeats_its_result(command):
    status, output, errors = command("run", "small.toml", "--out", "a", "--threads", "1")
    assert status == 0
    assert "warm-up 20/20" in errors
    assert "sampling 40/40" in errors
    assert f"plaquette     {gh.load('a').estimate('plaquette')}" in output
    assert command("summary", "a")[:2] == (0, output)
    summary = json.loads(command("summary", "a", "--json")[1])
    assert summary["trajectories"] == 40
    assert 0.5 < summary["acceptance"] <= 1
    assert summary["seconds_per_trajectory"] > 0
    assert summary["forces_per_trajectory"] == 3 * summary["method"]["steps"] + 1
    assert {"mean", "error", "tau_int"} <= set(summary["observables"]["plaquette"])


def test_without_out_the_directory_follows_from_the_settings(command, tmp_path):
    for change in ("seed=4", "hmc.trajectories=50", "seed=5"):
        assert command("run", "small.toml", "--set", change)[0] == 0
    runs = map(gh.load, (tmp_path / "runs").iterdir())
    assert sorted((run.seed, len(run.seconds)) for run in runs) == [(4, 50), (5, 40)]


def test_a_run_is_extended_by_the_same_command(command):
    command("run", "small.toml", "--out", "a")
    assert command("run", "small.toml", "--out", "a", "--set", "hmc.trajectories=50")[0] == 0
    assert gh.load("a").summary()["trajectories"] == 50


def test_json_has_null_and_not_nan(command):
    command("run", "small.toml", "--out", "a", "--set", "hmc.trajectories=2")
    summary = json.loads(command("summary", "a", "--json")[1], parse_constant=pytest.fail)
    assert summary["observables"]["plaquette"]["error"] is None


def test_init_prints_the_built_in_example(command):
    status, text, _ = command("init")
    assert status == 0
    assert runfile.parse(text) == runfile.read(None)
    target = runfile.parse(text).sample_arguments()["target"]
    assert repr(target) == "GaugeTheory((8, 8, 8, 8), SU(3), Wilson(beta=6.0))"
    uncommented = text.replace("\n# warmup", "\nwarmup").replace("\n# steps", "\nsteps")
    assert (runfile.parse(uncommented).hmc.warmup, runfile.parse(uncommented).hmc.steps) == (100, 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --set hmc.stpes=4", "unknown key 'hmc.stpes': did you mean 'hmc.steps'?"),
        ("run --set beta=5.5", "did you mean 'action.beta'?"),
        ("run --set lattice.group=SO(3)", "unknown group 'SO(3)'"),
        ("run --set hmc.steps=-4", "hmc.steps should be greater than or equal to 1, not -4"),
        ("run --set hmc.steps=2.5", "hmc.steps should be a valid integer"),
        ("run --set action.beta=nan", "finite"),
        ("run --set action.kind=fixed-point", "unknown action kind"),
        ("run --set hmc.integrator=omf3", "unknown integrator"),
        ("run --set hmc.integrator=[0.3,1,0.7]", "backwards"),
        ("run --set lattice.shape=[900,900,900,900]", "GB of memory"),
        ("run --set lattice.shape=[8,0,8,8]", "lattice.shape"),
        ("run --set lattice=3", "must be a table"),
        ("run --set seed", "KEY=VALUE"),
        ("run --threads 0", "threads"),
        ("run --device abacus", "unknown device"),
        pytest.param(
            "run --device cuda", "GPU", marks=pytest.mark.skipif(has_gpu(), reason="has a GPU")
        ),
        ("run missing.toml", "missing.toml"),
        ("run --out small.toml", "is a file"),
        ("run --set hmc.drift=qr", "unknown drift 'qr': choose from exponential, polar"),
        ("verify small.toml --plot a.doc", "--plot"),
        ("summary nowhere", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, cause, command, tmp_path):
    status, output, errors = command(*arguments.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert [path.name for path in tmp_path.iterdir()] == ["small.toml"]


def test_a_mistyped_key_is_named_rather_than_the_one_it_leaves_missing():
    with pytest.raises(gh.InputError, match=r"'action\.betta': did you mean 'action\.beta'"):
        runfile.parse(SMALL.replace("beta", "betta"))


def meaning(run_file):
    arguments = run_file.sample_arguments()
    return {**arguments, "target": arguments["target"].identity}


@given(
    group=st.sampled_from(["su3", "SU3", "su(3)", " SU( 3 ) ", "SU_3"]),
    integrator=st.sampled_from(["Force-Gradient", "force_gradient", "force gradient "]),
    case=st.sampled_from([str, str.upper, str.title]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "  \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    beta=st.sampled_from(["6", "6.00", "0.6e1"]),
)
def test_run_files_as_people_type_them(
    tmp_path_factory, group, integrator, case, newline, encoding, beta
):
    text = SMALL.replace("SU(3)", group).replace("force-gradient", integrator).replace("6.0", beta)
    path = tmp_path_factory.mktemp("typed") / "run.toml"
    path.write_bytes(case(text).replace("\n", newline).encode(encoding))
    assert meaning(runfile.read(path)) == meaning(runfile.parse(SMALL))


@given(st.integers(0, len(SMALL)), st.integers(0, 8), st.text('[]="\n.,-x1 ', max_size=4))
def test_a_mangled_run_file_is_read_or_refused_but_never_crashes(position, cut, insertion):
    try:
        arguments = runfile.parse(
            SMALL[:position] + insertion + SMALL[position + cut :]
        ).sample_arguments()
    except gh.InputError as error:
        assert "\n" not in str(error)
    else:
        assert arguments["draws"] >= 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_saves_and_says_how_to_go_on(tmp_path):
    (tmp_path / "long.toml").write_text(SMALL.replace("40", "10000000"))
    process = subprocess.Popen(
        [sys.executable, "-m", "gaugehmc", "run", "long.toml", "--out", "a"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        # A test run started in the background inherits SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert "warm-up" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "the same command goes on with the run in a" in errors
    assert "Traceback" not in errors
    assert gh.load(tmp_path / "a").final is not None


def test_verify_exits_with_0_for_an_exact_sampler_and_draws_its_plot(command, tmp_path):
    status, output, _ = command("verify", "small.toml", "--plot", "residuals.png")
    assert (status, output.splitlines()[-1]) == (0, "every check passed")
    assert (tmp_path / "residuals.png").read_bytes().startswith(b"\x89PNG")


def test_verify_exits_with_1_for_a_biased_drift_which_run_refuses(command):
    biased = ("small.toml", "--set", "hmc.drift=Gram-Schmidt-Rows", "--set", "hmc.steps=10")
    status, output, _ = command("verify", *biased, "--json", "--effort", "0.3")
    report = json.loads(output, parse_constant=pytest.fail)
    assert (status, report["passed"]) == (1, False)
    assert [report["checks"][name]["passed"] for name in ("reversibility", "volume")] == [
        False,
        True,
    ]
    assert command("run", *biased)[0] == 2
    assert "allow_bias is on" in command("run", *biased, "--set", "hmc.allow_bias=true")[1]
