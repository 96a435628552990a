"""The `gaugehmc` command. Results go to standard output, and all else to standard error."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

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
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as action.beta=5.8."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="Where to run.")] = "cpu",
    threads: Annotated[int | None, typer.Option(metavar="N", help="Left out: every core.")] = None,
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
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the estimates and diagnostics of a run, which may still be going on."""
    result = load(directory)
    print(json.dumps(result.summary()) if as_json else result)


def main() -> None:
    # A log in a narrow encoding must not cost the user the result.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, OSError, MemoryError) as error:
        print(f"gaugehmc: {error}", file=sys.stderr)
        sys.exit(2)
