import concurrent.futures
import math
import os
import subprocess
import sys

import numpy as np
import programs
import pytest
from helpers import EPS, map_kernel
from hypothesis import given, settings
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.jit import At, Codec, Grid, Row, Stencil, cache, cpu, native, open_device, sums
from gaugehmc.jit.cpu import Cpu
from gaugehmc.jit.layout import Layout
from manifolds import SU, Euclidean
from manifolds.tracing import Scratch, Spec

WIDTHS = [2, 4, 8]


def check_program(device, name, rng):
    traced, plain = programs.PROGRAMS[name]
    points = rng.normal(size=(19, 4))
    result = map_kernel(device, lambda x: traced(x)[None], points, 1)[:, 0]
    np.testing.assert_allclose(result, [plain(x) for x in points], rtol=1e-11)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_llvm_kernels_equal_numpy(name, lanes, rng):
    check_program(Cpu(lanes=lanes), name, rng)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_kernels_of_one_lane_equal_numpy(name, rng):
    check_program(Cpu(lanes=1, copies=8), name, rng)


def many_functions(q):
    """Calls that wait for each other, in groups that do not fill a vector, and a long sum."""
    rates = np.exp(q[:11]) / 3
    waves = np.sin(np.outer(rates, [0.3, 0.7])) * np.log1p(rates)[:, None]
    rows = np.logaddexp(0, np.tile(programs.ROWS, (7, 1)) @ q[11:15])
    return q @ q / 2 + np.sum(waves) + np.sum(np.tanh(q[15:])) + np.mean(rows)


@pytest.mark.parametrize("method", [gh.HMC(steps=3), gh.NUTS()], ids=["hmc", "nuts"])
def test_a_chain_has_the_same_bits_however_the_lanes_are_shared_out(method):
    target = gh.Target(Euclidean(21), many_functions)
    # The devices narrow to 1, 2 and 4 lanes, of 8, 4 and 4.
    first, *others = (
        gh.sample(target, draws=20, warmup=20, chains=3, seed=1, method=method, device=x).draws
        for x in (Cpu(3, lanes=8), Cpu(2, lanes=4), Cpu(1, lanes=4))
    )
    assert len(np.unique(first[..., 0])) > 20
    np.testing.assert_array_equal(others, [first] * len(others))


def test_grouped_calls_leave_scratch_memory_in_its_order(rng):
    def formula(x):
        """The first read waits for the exponentials, and the write after it does not."""
        memory = Scratch(2).set(0, x[0]).set(1, x[1])
        old = memory[(np.sum(np.exp(x)) > 6).astype(int)]
        return np.stack([old, memory.set(0, x[2]).set(1, x[3])[0]])

    x = rng.normal(size=(9, 4))
    expected = np.column_stack([np.where(np.exp(x).sum(axis=1) > 6, x[:, 1], x[:, 0]), x[:, 2]])
    np.testing.assert_array_equal(map_kernel(Cpu(lanes=2, copies=2), formula, x, 2), expected)


def test_whole_quotients_stay_whole():
    def formula(x):
        return np.stack([x[0] // 49, x[0].astype(int) / 49])

    whole = np.arange(9.0)[:, None]
    np.testing.assert_array_equal(map_kernel("cpu", formula, 49 * whole, 2), whole * [1, 1])


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_cuda_kernels_equal_numpy(name, cuda, rng):
    check_program(cuda, name, rng)


def _combine(operations, parts):
    return st.builds(
        lambda op, fs: lambda x: op(*(f(x) for f in fs)), st.sampled_from(operations), parts
    )


# Bounded and well conditioned, so that rounding is not amplified.
expressions = st.recursive(
    st.integers(0, 3).map(lambda i: lambda x: x[..., i])
    | st.sampled_from([0.0, 1.0, -1.0, 0.5, 0.3]).map(
        lambda c: lambda x: np.full_like(x[..., 0], c)
    ),
    lambda inner: (
        _combine([np.negative, np.sin, np.cos, np.abs, np.tanh], st.tuples(inner))
        | _combine(
            [
                np.add,
                np.subtract,
                np.multiply,
                np.minimum,
                lambda a, b: a / (2 + b * b),
                np.logaddexp,
            ],
            st.tuples(inner, inner),
        )
    ),
    max_leaves=25,
)


@given(expressions, st.sampled_from(WIDTHS))
@settings(max_examples=80)
def test_any_expression_compiles_to_what_numpy_computes(expression, lanes):
    points = np.random.default_rng(0).uniform(-1, 1, size=(9, 4))
    result = map_kernel(Cpu(lanes=lanes), lambda x: expression(x)[None], points, 1)
    np.testing.assert_allclose(result[:, 0], expression(points), rtol=1e-13, atol=1e-13)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [np.exp, np.log, np.sin, np.cos])
def test_vector_elementary_functions_are_good_to_two_roundings(function, rng):
    sizes = 10.0 ** rng.uniform(-320, 14 if function in (np.sin, np.cos) else 308, 20_000)
    special = [0.0, 1.0, np.inf, np.nan, 709.7, 709.8, 745.0, 746.0, 5e-324]
    x = np.concatenate([sizes, rng.uniform(0, 4, 20_000), rng.uniform(0, 750, 5000), special])
    x = np.concatenate([x, -x, np.arange(1000) * np.pi / 2])
    result = map_kernel("cpu", lambda y: function(y), x[:, None], 1)[:, 0]
    np.testing.assert_allclose(result, function(x), rtol=2 * EPS, atol=1e-323)


def test_parameters_and_data_reach_a_kernel_at_run_time():
    def formula(x, scale, index, table):
        return scale * x + table[index]

    values, table = np.arange(6.0).reshape(3, 2), np.array([[10.0, 20], [30, 40]])
    np.testing.assert_array_equal(
        map_kernel("cpu", formula, values, 2, 0.5, 1, table), values / 2 + table[1]
    )


shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


def check_shift(device, chains, shape, offset):
    grid = Grid(device, chains, shape)
    values = np.arange(chains * math.prod(shape) * 6.0).reshape(chains, *shape, 2, 3)
    source, shifted = grid.field(Codec(3), 2), grid.field(Codec(3), 2)
    grid.upload(source, values)
    rows = [Row([At("a", 0, offset)], [At("b", 1)]), Row([At("a", 1)], [At("b", 0)])]
    grid.sweep(Stencil(lambda x: x, rows))(a=source, b=shifted)
    result = grid.download(shifted)
    axes = range(1, len(shape) + 1)
    np.testing.assert_array_equal(
        result[..., 1, :], np.roll(values[..., 0, :], np.negative(offset), axes)
    )
    np.testing.assert_array_equal(result[..., 0, :], values[..., 1, :])


@given(st.integers(1, 5), shapes, st.sampled_from(WIDTHS), st.lists(st.integers(-3, 3), min_size=4))
@settings(max_examples=200)
def test_neighbours_are_periodic_for_any_extents_chains_and_width(chains, shape, lanes, offset):
    check_shift(Cpu(lanes=lanes), chains, shape, tuple(offset[: len(shape)]))


@pytest.mark.parametrize(("chains", "shape"), [(1, (4, 4, 4, 8)), (3, (5, 7, 3)), (40, (3,))])
def test_neighbours_on_cuda(chains, shape, cuda):
    check_shift(open_device(cuda), chains, shape, (1, -2, 1, -1)[: len(shape)])


def test_even_lattices_need_no_padding_and_no_gathers():
    layout = Layout(1, (6, 10, 4, 12), 8)
    assert layout.slots == layout.volume
    assert (layout.neighbours([((1, 0, 0, -1), None), ((0, -1, 1, 0), None)]).entries >= 0).all()


def test_a_stencil_that_would_race_is_refused():
    with pytest.raises(ValueError, match="neighbour"):
        Stencil(lambda x: x, [Row([At("a", 0, (1,))], [At("a")])])


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.randoms())
def test_limb_sums_do_not_depend_on_order(terms, random):
    total = sums.split(np.array(terms)).sum(axis=0)
    random.shuffle(terms)
    np.testing.assert_array_equal(sums.split(np.array(terms)).sum(axis=0), total)
    assert sums.value(total) == pytest.approx(
        math.fsum(terms), rel=2 * EPS, abs=len(terms) * 2.0**-69
    )


def test_a_small_difference_of_large_sums_keeps_its_digits(rng):
    terms = rng.uniform(0, 1e6, 10**5)
    before, after = (sums.split(np.append(terms, last)).sum(axis=0) for last in (0.0, 1e-9))
    assert sums.value(after - before) == pytest.approx(1e-9, rel=1e-11)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_limb_sums_report_a_term_that_is_not_finite(bad):
    assert not np.isfinite(sums.value(sums.split(np.array([1.0, bad])).sum(axis=0)))


def short_run(beta=5.0, length=0.5, steps=2, shape=(4, 4), **options):
    theory = gh.GaugeTheory(shape, SU(3), gh.Wilson(beta))
    return gh.sample(
        theory, draws=1, warmup=0, method=gh.HMC(steps=steps, length=length), **options
    )


@pytest.fixture
def kernels_emitted(monkeypatch):
    found, emit = [], cpu.kernel_ir
    monkeypatch.setattr(cpu, "kernel_ir", lambda *args: found.append(emit(*args)) or found[-1])
    return found


def test_beta_step_size_seed_and_extents_compile_nothing_new(kernels_emitted):
    short_run(seed=1)
    first = set(kernels_emitted)
    short_run(beta=1.0, length=1.0, steps=1, shape=(5, 6), seed=2)
    assert len(first) > 5
    assert set(kernels_emitted) == first


@pytest.mark.parametrize(
    ("processor", "lanes", "instruction", "register"),
    [
        (
            native.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"),
            8,
            "vfmadd",
            "zmm",
        ),
        (native.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2"), 4, "vfmadd", "ymm"),
        (native.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 2, "fmla", ".2d"),
    ],
)
def test_each_width_compiles_to_its_own_vector_instructions(
    processor, lanes, instruction, register, kernels_emitted
):
    assert processor.lanes == lanes
    short_run(device=Cpu(lanes=lanes))
    target = gh.Target(Euclidean(21), many_functions)
    gh.sample(target, draws=1, warmup=0, method=gh.HMC(steps=1), device=Cpu(lanes=lanes))
    for ir in kernels_emitted:
        assembly = processor.machine().emit_assembly(processor.parse(ir))
        if "llvm.fma.v" in ir:
            assert any(instruction in line and register in line for line in assembly.splitlines())


def test_cache_builds_once_and_replaces_a_damaged_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("GAUGEHMC_CACHE_DIR", str(tmp_path))
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"third") == b"third"
    assert cache.cached("key", lambda: b"fourth") == b"third"


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GAUGEHMC_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.cached("key", lambda: b"code") == b"code"


def test_concurrent_runs_share_a_cold_cache_and_a_later_one_compiles_nothing(tmp_path):
    script = (
        "import gaugehmc as gh; "
        "print(gh.sample(gh.Phi4((4, 4), 1, 1), draws=3, warmup=0, seed=1).final.sum())"
    )

    def run(prefix=""):
        environment = {**os.environ, "GAUGEHMC_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", prefix + script], env=environment)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = set(pool.map(run, [""] * 4))
    assert {entry.suffix for entry in tmp_path.iterdir()} == {".kernel"}
    assert results == {
        run("from gaugehmc.jit.native import Processor; del Processor.object_code; ")
    }


@pytest.mark.parametrize("accumulators", [2, 12, 24])
@pytest.mark.parametrize("dtype", [float, complex])
def test_large_products_read_their_factors_in_any_order(accumulators, dtype, rng, monkeypatch):
    monkeypatch.setattr(native.Processor, "registers", accumulators * 4 // 3 + 1)
    square, wide = Spec((9, 9), dtype), Spec((9, 7), dtype)

    def products(x):
        u, v = square.from_reals(x[: square.size]), wide.from_reals(x[square.size :])
        twice = u.conj().T @ (u.T @ v)
        return wide.to_reals((twice @ twice.conj().T) @ u.conj() @ u[::-1] @ v)

    points = rng.normal(size=(5, square.size + wide.size))
    result = map_kernel(Cpu(), products, points, wide.size)
    np.testing.assert_allclose(result, [products(x) for x in points], rtol=0, atol=1e-8)
