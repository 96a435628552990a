"""The examples, and the Python in the README and the manual, run as they stand."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest
from helpers import assert_agrees

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


LONG = ("su2_deconfinement.py", "su3_flow_scale.py")
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name not in LONG]


@pytest.fixture
def prepare(request, monkeypatch, tmp_path):
    """Takes the code that is about to run, in an empty directory and with CuPy emulated."""

    def prepare(code):
        monkeypatch.chdir(tmp_path)
        if "import cupy" in code:
            request.getfixturevalue("emulated_gpu")

    return prepare


@pytest.mark.slow
def test_the_example_finds_the_deconfinement_transition_of_su2():
    found = runpy.run_path(str(ROOT / "examples" / LONG[0]))
    assert found["error"] < 0.002
    assert abs(found["beta_c"] - 2.2986) < 4 * found["error"]


@pytest.mark.slow
def test_the_example_finds_the_flow_scale_of_su3():
    run = runpy.run_path(str(ROOT / "examples" / LONG[1]))["run"]
    assert_agrees(run.estimate("t0"), 2.7854, 0.07, exact_error=0.0062)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_example_prints_estimates_without_warnings(example, capsys, monkeypatch, prepare):
    prepare(example.read_text("utf-8"))
    monkeypatch.setattr("sys.argv", [example.name])
    runpy.run_path(str(example))
    output = capsys.readouterr().out
    assert "±" in output
    assert not re.search("unknown|warning", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page_runs_and_prints_results(page, capsys, prepare):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    # PyTorch is too large for the extra "dev".
    has_torch = importlib.util.find_spec("torch") is not None
    code = "\n".join(block for block in blocks if has_torch or "import torch" not in block)
    prepare(code)
    exec(compile(code, page.name, "exec"), {})
    assert re.search("±|at most", capsys.readouterr().out)
