"""The tables of a run file, and the arguments of `sample` that they stand for."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gaugehmc.cli.options import extents_in
from gaugehmc.errors import InputError, one_of
from gaugehmc.lattice.gauge.actions import ACTIONS, Action
from gaugehmc.lattice.gauge.flow import Flow
from gaugehmc.lattice.gauge.groups import parse_group
from gaugehmc.lattice.gauge.heat_bath import HeatBath
from gaugehmc.lattice.gauge.measurements import Measure, Measurement, WilsonLoops
from gaugehmc.lattice.gauge.stout import Stout
from gaugehmc.lattice.gauge.theory import GaugeTheory
from gaugehmc.sampler.methods import HMC
from gaugehmc.storage.configurations import names_a_file


def _whole(value: Any) -> Any:
    """TOML reads 1e4 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _extents(value: Any) -> Any:
    """As options spell them too: "4x4x8"."""
    return (extents_in(value) or value) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
Extents = Annotated[list[Count], BeforeValidator(_extents)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StoutTable(Table):
    rho: float
    steps: Count = 1
    spatial: bool = False


class _Smearable(Table):
    stout: StoutTable | None = None

    @property
    def smearing(self) -> Stout | None:
        return Stout(**self.stout.model_dump()) if self.stout else None


class LatticeTable(Table):
    shape: Extents
    group: str = "SU(3)"
    boundary: str = "periodic"
    twist: dict[str, Whole] = {}
    start: str = "cold"


class ActionTable(_Smearable):
    kind: str = "wilson"
    beta: float
    anisotropy: float = 1.0

    def action(self) -> Action:
        plain = ACTIONS[one_of("action kind", self.kind, ACTIONS)](self.beta, self.anisotropy)
        return self.smearing(plain) if self.smearing else plain


class HmcTable(Table):
    trajectories: Count
    thermalise: Whole = Field(0, ge=0)
    warmup: Whole | None = Field(None, ge=0)
    length: float = Field(1.0, gt=0)
    integrator: str | list[float] = "omf4"
    steps: Count | None = None
    drift: str = "exponential"
    allow_bias: bool = False
    jitter: float = 0.0
    target_acceptance: float | None = None

    def arguments(self) -> dict[str, Any]:
        stages = {"draws": self.trajectories, "thermalise": self.thermalise, "warmup": self.warmup}
        own = self.model_dump(exclude={"trajectories", "drift", *stages})
        return {**stages, "method": HMC(**own)}


class HeatBathTable(Table):
    updates: Count
    warmup: Whole | None = Field(None, ge=0)
    overrelaxation: Whole = HeatBath.overrelaxation

    def arguments(self) -> dict[str, Any]:
        return {
            "draws": self.updates,
            "warmup": self.warmup,
            "method": HeatBath(self.overrelaxation),
        }


class MeasureTable(_Smearable):
    observables: Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
    every: Count = 1

    def measurement(self) -> Measurement:
        return Measure(*self.observables, every=self.every, smearing=self.smearing)


class WilsonLoopsTable(_Smearable):
    size: Extents = Field(min_length=2, max_length=2)
    every: Count = 1

    def measurement(self) -> Measurement:
        return WilsonLoops(*self.size, every=self.every, smearing=self.smearing)


class FlowTable(Table):
    time: float
    step: float | None = None
    action: str = Flow.action
    tolerance: float = Flow.tolerance
    spacing: float | None = None
    slices: bool = False
    reference: float | None = None
    every: Count = 1

    def measurement(self) -> Measurement:
        return Flow(**self.model_dump())


class SaveTable(Table):
    every: Count
    format: str = "npy"


class RunFile(Table):
    seed: Whole | None = Field(None, ge=0)
    chains: Count = 1
    lattice: LatticeTable
    action: ActionTable
    hmc: HmcTable | None = None
    heatbath: HeatBathTable | None = None
    measure: MeasureTable | None = None
    wilson_loops: WilsonLoopsTable | None = None
    flow: FlowTable | None = None
    save: SaveTable | None = None

    def sample_arguments(self, folder: Path = Path()) -> dict[str, Any]:
        """A start file is looked for in the run file's `folder` too."""
        lattice, updates = self.lattice, self.hmc or self.heatbath
        if updates is None or (self.hmc and self.heatbath):
            raise InputError("a run file needs either [hmc] or [heatbath], and not both")
        group = parse_group(lattice.group, self.hmc.drift if self.hmc else None)
        target = GaugeTheory(
            lattice.shape,
            group,
            self.action.action(),
            boundary=lattice.boundary,
            twist=lattice.twist,
        )
        measured = [x.measurement() for x in (self.measure, self.wilson_loops, self.flow) if x]
        start = lattice.start.strip()
        return {
            "target": target,
            "chains": self.chains,
            "seed": self.seed,
            "init": _found(start, folder) if names_a_file(target, start) else start.lower(),
            "measure": measured or None,
            **updates.arguments(),
            **(
                {"save_every": self.save.every, "save_format": self.save.format}
                if self.save
                else {}
            ),
        }

    def digest(self) -> str:
        """Of the keys that cannot change when a run goes on."""
        free: Any = {"hmc": {"trajectories"}, "heatbath": {"updates"}, "save": True}
        text = self.model_dump_json(exclude=free, exclude_defaults=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def _found(name: str, folder: Path) -> Path:
    here, beside = Path(name).expanduser(), folder / name
    if here.exists() and beside.exists() and not here.samefile(beside):
        raise InputError(
            f"lattice.start could be {here.absolute()} or {beside}: give the whole path"
        )
    return beside if beside.exists() else here
