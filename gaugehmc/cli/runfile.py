"""Run files: TOML, checked key by key, and turned into the arguments of `sample`."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gaugehmc.errors import InputError, one_of, suggestion
from gaugehmc.lattice.chains import STARTS
from gaugehmc.lattice.gauge import GaugeTheory
from gaugehmc.lattice.wilson import Wilson
from gaugehmc.sampler.hmc import HMC
from manifolds import SU, U1, MatrixGroup


def _whole(value: Any) -> Any:
    """TOML reads 1e4 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class LatticeTable(_Table):
    shape: list[Annotated[Whole, Field(ge=1)]]
    group: str = "SU(3)"
    boundary: str = "periodic"
    start: str = "cold"


class ActionTable(_Table):
    kind: str = "wilson"
    beta: float


class HmcTable(_Table):
    trajectories: Whole = Field(ge=1)
    warmup: Whole | None = Field(None, ge=0)
    length: float = Field(1.0, gt=0)
    integrator: str | list[float] = "omf4"
    steps: Whole | None = Field(None, ge=1)
    drift: str = "exponential"
    allow_bias: bool = False
    jitter: float = 0.0
    target_acceptance: float = HMC.target_acceptance


class RunFile(_Table):
    seed: Whole | None = Field(None, ge=0)
    chains: Whole = Field(1, ge=1)
    lattice: LatticeTable
    action: ActionTable
    hmc: HmcTable

    def sample_arguments(self) -> dict[str, Any]:
        one_of("boundary", self.lattice.boundary, ["periodic"])
        one_of("action kind", self.action.kind, ["wilson"])
        group, action = parse_group(self.lattice.group, self.hmc.drift), Wilson(self.action.beta)
        return {
            "target": GaugeTheory(self.lattice.shape, group, action),
            "draws": self.hmc.trajectories,
            "warmup": self.hmc.warmup,
            "chains": self.chains,
            "seed": self.seed,
            "method": HMC(**self.hmc.model_dump(exclude={"trajectories", "warmup", "drift"})),
            "init": one_of("start", self.lattice.start, STARTS),
        }


def parse_group(name: str, drift: str | None = None) -> MatrixGroup:
    match = re.fullmatch(r"\s*(s?u)[\s_-]*(?:\(\s*(\d{1,9})\s*\)|(\d{1,9}))\s*", name.lower())
    family, n = (match[1], int(match[2] or match[3])) if match else ("", 0)
    if not ((family == "su" and n >= 2) or (family == "u" and n == 1)):
        raise InputError(f"unknown group {name!r}: choose U(1), or SU(N) with N at least 2")
    try:
        return SU(n, drift) if family == "su" else U1(drift)
    except ValueError as error:
        raise InputError(str(error).replace("give a function, or one of", "choose from")) from None


def example_text() -> str:
    return resources.files(__package__).joinpath("example.toml").read_text(encoding="utf-8")


def _fold_keys(table: dict[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in folded:
            raise InputError(f"the key {key.lower()!r} is given twice, in different letter case")
        folded[key.lower()] = _fold_keys(value) if isinstance(value, dict) else value
    return folded


def _override(document: dict[str, Any], assignment: str) -> None:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals and text):
        raise InputError(f"--set takes KEY=VALUE, such as action.beta=5.8, not {assignment!r}")
    *tables, name = key.lower().split(".")
    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise InputError(f"--set {key}: {table} is not a table")
    try:
        document[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        document[name] = text  # the shell has usually taken the quotes off a string


def _keys(table: Any = RunFile, prefix: str = "") -> list[str]:
    keys = []
    for name, field in table.model_fields.items():
        keys.append(prefix + name)
        if hasattr(field.annotation, "model_fields"):
            keys += _keys(field.annotation, f"{prefix}{name}.")
    return keys


def _explain(error: ValidationError) -> str:
    # A mistyped key also leaves the right one missing, and is the better thing to report.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key, known = ".".join(map(str, problem["loc"][:2])), _keys()
    if problem["type"] == "extra_forbidden":
        misplaced = [other for other in known if other.split(".")[-1] == problem["loc"][-1]]
        hint = f"did you mean {misplaced[0]!r}?" if misplaced else suggestion(key, known)
        return f"unknown key {key!r}: {hint}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "model_type":
        return f"{key} must be a table, [{key}]"
    return f"{key} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


def parse(text: str, overrides: Sequence[str] = ()) -> RunFile:
    try:
        document = _fold_keys(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"the run file is not valid TOML: {error}") from None
    for assignment in overrides:
        _override(document, assignment)
    try:
        return RunFile.model_validate(document)
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def read(path: Path | None, overrides: Sequence[str] = ()) -> RunFile:
    """A run file, or the built-in example."""
    try:
        return parse(path.read_text(encoding="utf-8-sig") if path else example_text(), overrides)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be") from None
