"""The examples, and the Python in the README and the manual, run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_prints_estimates_without_warnings(example, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [example.name])
    runpy.run_path(str(example))
    output = capsys.readouterr().out
    assert "±" in output
    assert not re.search("unknown|warning", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page_runs_and_prints_results(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {})
    assert re.search("±|at most", capsys.readouterr().out)
