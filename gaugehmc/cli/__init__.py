"""The `gaugehmc` command. Results go to standard output, and all else to standard error."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from gaugehmc.checks import verification
from gaugehmc.cli import runfile
from gaugehmc.errors import InputError
from gaugehmc.sampling import sample
from gaugehmc.storage.directory import load

app = typer.Typer(
    help="Hamiltonian Monte Carlo for lattice gauge fields.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as action.beta=5.8."),
]
DeviceName = Annotated[str, typer.Option("--device", metavar="cpu|cuda", help="Where to run.")]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Left out: every core.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _new_directory(file: Path | None) -> Path:
    stem = f"{file.stem if file else 'example'}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Path("runs", f"{stem}-{time.time_ns() % 10**9 // 1000:06}")


@app.command()
def run(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN.toml]", help="Left out: the example that `init` prints."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A run in it is resumed or extended. Left out: a new directory in runs/.",
        ),
    ] = None,
    overrides: Overrides = None,
    device: DeviceName = "cpu",
    threads: Threads = None,
) -> None:
    """Sample a gauge field, and print the summary."""
    arguments = runfile.read(file, overrides or []).sample_arguments()
    out = out or _new_directory(file)
    try:
        result = sample(**arguments, device=device, threads=threads, out=out, progress=True)
    except KeyboardInterrupt:
        print(f"interrupted: run the same command with --out {out} to go on", file=sys.stderr)
        raise typer.Exit(130) from None
    print(f"stored in {out}", file=sys.stderr)
    print(result)


@app.command()
def init() -> None:
    """Print a commented run file."""
    print(runfile.example_text(), end="")


@app.command()
def summary(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")],
    as_json: AsJson = False,
) -> None:
    """Print the estimates and diagnostics of a run, which may still be going on."""
    result = load(directory)
    print(json.dumps(result.summary()) if as_json else result)


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(metavar="RUN.toml", help="A run file.")],
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the residuals: .png, .pdf or .svg.")
    ] = None,
    effort: Annotated[
        float, typer.Option(metavar="X", help="Multiplies the work of each check.")
    ] = 1.0,
    overrides: Overrides = None,
    device: DeviceName = "cpu",
    threads: Threads = None,
) -> None:
    """Check that a run file's sampler is exact. The exit status is 1 if a check fails."""
    arguments = runfile.read(file, overrides or []).sample_arguments()
    if plot and (plot.suffix.lower() not in (".png", ".pdf", ".svg") or not plot.parent.is_dir()):
        raise InputError(
            f"--plot needs a .png, .pdf or .svg file in a directory that exists, not {plot}"
        )
    shared = {key: arguments[key] for key in ("target", "method", "seed", "init")}
    report = verification.verify(**shared, effort=effort, device=device, threads=threads)
    print(json.dumps(report.summary()) if as_json else report)
    if plot:
        report.plot(plot)
    raise typer.Exit(0 if report.passed else 1)


def main() -> None:
    # A log in a narrow encoding must not cost the user the result.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, OSError, MemoryError) as error:
        print(f"gaugehmc: {error}", file=sys.stderr)
        sys.exit(2)
