"""Whether this process is one of an MPI job. Only then is mpi4py imported."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import signal
import sys
import time
from types import TracebackType
from typing import Any

from gaugehmc.errors import InputError
from gaugehmc.parallel.ranks import ALONE, MpiRanks, Ranks

# The variables that give a process its rank, and the job's size. Slurm's own come last, since it
# also starts the helpers of mpiexec.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_HEAD_START_SECONDS = 4
_usual_report = sys.excepthook
_WAY_OUT = "or set GAUGEHMC_MPI=0 for each process to work by itself"


def _is_off() -> bool:
    return os.environ.get("GAUGEHMC_MPI", "").strip() == "0"


def _from_launcher() -> tuple[int, int] | None:
    if _is_off():
        return None
    for names in _LAUNCHERS:
        own_rank, size = (os.environ.get(name, "") for name in names)
        if own_rank.isdecimal() and size.isdecimal():
            return int(own_rank), int(size)
    return None


def _is_running() -> bool:
    """A call to an MPI that has not been started, or has been ended, kills the process."""
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized() and not mpi.Is_finalized())


def launched() -> tuple[int, int]:
    """The rank and the size, as the launcher or a running MPI has them."""
    if found := _from_launcher():
        return found
    # These launchers do not say how many processes there are.
    own_rank = os.environ.get("PMIX_RANK") or os.environ.get("PALS_RANKID")
    if not _is_off() and (own_rank or _is_running()):
        comm = _mpi(int(own_rank or 0)).COMM_WORLD
        return comm.rank, comm.size
    return 0, 1


def end_job_on_uncaught_errors() -> None:
    """Until the ranks have met. A launcher may let the others wait for a rank that never comes."""
    own_rank, size = _from_launcher() or (0, 1)
    if size > 1 and hasattr(signal, "alarm") and importlib.util.find_spec("mpi4py"):

        def report_and_end(*error: Any) -> None:
            # If all have failed, rank 0 speaks and ends the job first.
            if own_rank:
                time.sleep(_HEAD_START_SECONDS)
            _usual_report(*error)
            sys.stderr.flush()
            # Starting MPI waits for the others, but tells the launcher that this end matters.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HEAD_START_SECONDS // 2)
            _mpi(own_rank).COMM_WORLD.Abort(1)

        sys.excepthook = report_and_end


def rank() -> int:
    """This process's number in its MPI job, and 0 without one."""
    return launched()[0]


def _refuse(own_rank: int, cause: str) -> InputError:
    """With no MPI to agree by, the other ranks leave. A status would have rank 0 killed first."""
    if own_rank:
        raise SystemExit(0)
    return InputError(f"{cause}, {_WAY_OUT}")


def _mpi(own_rank: int) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        state = (
            "is not installed" if getattr(error, "name", "") == "mpi4py" else "finds no MPI library"
        )
        raise _refuse(
            own_rank,
            f"this is one of several processes of an MPI job, but mpi4py {state}: "
            "install gaugehmc with its extra 'mpi'",
        ) from error
    return MPI


@functools.cache
def _world() -> Ranks:
    own_rank, size = launched()
    comm = _mpi(own_rank).COMM_WORLD
    if comm.size != size:
        raise _refuse(
            own_rank,
            f"{size} processes were started, but MPI joins {comm.size}: start them with the "
            "mpiexec of the MPI that mpi4py uses",
        )
    ranks = MpiRanks(comm)

    def report_once(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
        if not _is_running():
            _usual_report(kind, error, trace)
            return
        ranks.end_unless_shared(error)
        ranks.on_first(lambda: _usual_report(kind, error, trace))

    sys.excepthook = report_once
    return ranks


@functools.cache
def _key() -> int:
    """Under it a communicator keeps its ranks, until the user frees it."""
    return _mpi(0).Comm.Create_keyval(delete_fn=lambda comm, key, ranks: ranks.free())


def ranks_of(comm: Any = None) -> Ranks:
    """Those of an mpi4py communicator or, for None, of the whole job."""
    if comm is None:
        return _world() if launched()[1] > 1 else ALONE
    if not hasattr(comm, "Dup") or not comm:
        raise InputError(f"comm must be a communicator of mpi4py, not {comm!r}")
    if comm.size == 1:
        return ALONE
    if comm == _mpi(0).COMM_WORLD and not _is_off():
        return ranks_of()
    if comm.Get_attr(_key()) is None:
        comm.Set_attr(_key(), MpiRanks(comm))
    return comm.Get_attr(_key())


@functools.cache
def mpi_takes_gpu_memory() -> bool:
    """Open MPI and MPICH both have a function that says so."""
    if given := os.environ.get("GAUGEHMC_CUDA_AWARE_MPI", "").strip():
        return given != "0"
    query = getattr(ctypes.CDLL(_mpi(0).__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())
