import importlib.util
import os
import shutil
import sys

import fake_cupy
import numpy as np
import pytest
from hypothesis import settings

from gaugehmc.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """One cache for all the workers of a test run, and not the user's own."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAUGEHMC_CACHE_DIR", str(shared / "kernels"))
        if "PYTEST_XDIST_WORKER" in os.environ:
            # The workers already fill the cores. Tests of threads ask for their own.
            patch.setattr("os.sched_getaffinity", lambda pid: {0}, raising=False)
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(2024)


@pytest.fixture
def mixed_precision(monkeypatch):
    """Gives a small lattice the solver of a large one."""
    monkeypatch.setattr("gaugehmc.fermions.solver._TINY", 0)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """arguments ↦ (status, output, errors), in the test's own directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gaugehmc", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def emulated_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.fixture
def emulated_gpu(monkeypatch, emulated_kernels):
    """Makes `device="cuda"` build its kernels for the host."""
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    module = fake_cupy.build_module(emulated_kernels)
    monkeypatch.setitem(sys.modules, "cupy", module)
    # Its arrays must not reach a later test on a real card.
    monkeypatch.setattr("gaugehmc.jit.gpu_arrays._constants", {})
    return module


def has_gpu():
    if importlib.util.find_spec("cupy") is None:
        return False
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except RuntimeError:
        return False


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def cuda(request):
    """The same test runs on the emulation, and on a card where there is one."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    return "cuda"


@pytest.fixture
def cp(cuda):
    """CuPy, or its stand-in."""
    return importlib.import_module("cupy")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")
