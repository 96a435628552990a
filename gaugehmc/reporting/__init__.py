"""`report`: one HTML page about a run, which needs no network and no other file."""

from __future__ import annotations

import os
import secrets
from importlib import resources
from pathlib import Path
from typing import Any

from gaugehmc.errors import InputError
from gaugehmc.run import Run, wording
from gaugehmc.storage.directory import load

_PAGE = "report.html"


def report(run: Run | str | os.PathLike[str], path: str | os.PathLike[str] | None = None) -> Path:
    """Write the page for a run, or for a run directory. Left out, `path` is in that directory."""
    import jinja2

    from gaugehmc.reporting.plots import sections

    if not isinstance(run, Run):
        path, run = path or Path(run, _PAGE), load(run)
    if path is None or Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report needs the path of an .html file, not {path}")
    if not Path(path).parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {Path(path).parent}")
    source = resources.files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        run=run, wording=wording, sections=sections(run), costs=_costs(run.summary())
    )
    # A full disk must not cost the earlier page.
    draft = Path(f"{path}.{secrets.token_hex(4)}.draft")
    try:
        draft.write_text(page, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return Path(path)


def _costs(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Each term, with its share of a trajectory's time."""
    whole = summary["seconds_per_trajectory"]
    return [
        term | {"share": term["forces_per_trajectory"] * term["seconds_per_force"] / whole}
        for term in summary["terms"]
    ]
