"""`value_and_grad`, written by hand or derived by JAX or PyTorch."""

import numpy as np
import pytest
from helpers import assert_agrees

import gaugehmc as gh
from gaugehmc.jit import open_device
from gaugehmc.sampler.array_streams import ArrayStreams
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds import (
    SU,
    Euclidean,
    Implicit,
    Interval,
    Positive,
    Product,
    Real,
    Simplex,
    Sphere,
    Stiefel,
)

FIXED = {"hmc": gh.HMC(steps=4, length=1.0), "nuts": gh.NUTS(step_size=0.3, max_depth=3)}
MIXED = Product(
    scale=Positive(), turn=SU(2), share=Interval(1, 3, 2), inner=Product(Sphere(3), Simplex(3))
)
LINK = np.array([[1 + 2j, 0.5j], [-1, 0.3 - 1j]])


def mixed_potential(q):
    """Only operators, which NumPy, JAX and PyTorch share."""
    axis, weights = q.inner
    link = sum(complex(LINK[i, j]) * q.turn[i, j] for i, j in np.ndindex(2, 2)).real
    return q.scale * (2 + q.share[0] * weights[1]) + link + q.share[1] * axis[2]


def mixed_by_hand(q):
    axis, weights = q.inner
    scale, (first, second) = q.scale, q.share.T
    link = np.sum(LINK * q.turn, axis=(1, 2)).real
    return scale * (2 + first * weights[:, 1]) + link + second * axis[:, 2], {
        "inner": (np.outer(second, [0, 0, 1]), np.outer(scale * first, [0, 1, 0])),
        "scale": 2 + first * weights[:, 1],
        "share": np.stack([scale * weights[:, 1], axis[:, 2]], axis=1),
        "turn": np.broadcast_to(LINK.conj(), q.turn.shape),
    }


def derived(library, potential):
    pytest.importorskip(library)
    return getattr(gh, f"from_{library}")(potential)


def short_run(target, method="hmc", **options):
    return gh.sample(target, draws=4, warmup=0, chains=3, seed=1, method=FIXED[method], **options)


def assert_same_draws(found, expected):
    assert expected.stats["accepted"].any()
    for name, draws in expected.parameters.items():
        np.testing.assert_allclose(found.parameters[name], draws, rtol=0, atol=1e-10)


def normal(q):
    return np.sum(q * q, axis=-1) / 2, q


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("library", ["numpy", "jax", "torch"])
def test_a_given_gradient_of_complex_bounded_and_nested_parts_gives_the_traced_chain(
    library, method
):
    function = mixed_by_hand if library == "numpy" else derived(library, mixed_potential)
    expected = short_run(gh.Target(MIXED, mixed_potential), method, device="numpy")
    assert_same_draws(short_run(gh.Target(MIXED, value_and_grad=function), method), expected)


def test_jax_runs_in_float64_and_leaves_its_default_alone():
    jax = pytest.importorskip("jax")
    value, gradient = gh.from_jax(lambda q: q @ q / 2)(np.full((2, 1), 1 + 1e-12))
    assert np.asarray(gradient).tolist() == [[1 + 1e-12]] * 2
    assert value.dtype == np.float64
    assert jax.numpy.ones(1).dtype == np.float32


@pytest.mark.parametrize("name", ["array", "number", "number in a branch"])
def test_a_jax_potential_follows_what_it_has_captured(name):
    jax = pytest.importorskip("jax")
    captured = {"array": np.zeros(2), "number": 1.0, "number in a branch": 1.0}

    def potential(q):
        square = jax.numpy.sum((q - captured["array"]) ** 2) * captured["number"]
        return jax.lax.cond(q[0] < 99, lambda: captured["number in a branch"] * square, q.sum)

    target = gh.Target(Euclidean(2), value_and_grad=gh.from_jax(potential))
    for _ in range(2):
        run = short_run(target)
        array, *numbers = captured.values()
        expected = np.prod(numbers) * np.sum((run.draws - array) ** 2, axis=-1)
        np.testing.assert_allclose(run.observables["potential"], expected, rtol=1e-13)
        captured[name] += 1e-10


def test_torch_parameters_and_tensors_that_record_gradients_are_taken():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))

    def by_backward(q):
        q = torch.from_numpy(q).requires_grad_()
        value = (weight * q * q).sum(1) / 2
        return value, torch.autograd.grad(value.sum(), q, create_graph=True)[0]

    expected = short_run(gh.Target(Euclidean(2), value_and_grad=normal), init=np.ones(2))
    for function in (by_backward, gh.from_torch(lambda q: (weight * q * q).sum() / 2)):
        found = short_run(gh.Target(Euclidean(2), value_and_grad=function), init=weight)
        assert_same_draws(found, expected)


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("space", [Euclidean(2), Real(2)], ids=repr)
def test_a_function_may_reuse_its_results_and_write_into_its_argument(space, method):
    value, gradient = np.empty(3), np.empty((3, 2))

    def thrifty(q):
        value[:], gradient[:] = normal(q)
        q[:] = np.nan
        return value, gradient

    expected = short_run(gh.Target(space, value_and_grad=normal), method)
    assert_same_draws(short_run(gh.Target(space, value_and_grad=thrifty), method), expected)


PAIR = Product(a=Euclidean(2), b=Positive(2))


@pytest.mark.parametrize(
    ("space", "result", "words"),
    [
        (Euclidean(2), lambda q: None, "a pair"),
        (Euclidean(2), lambda q: q[:2], "a pair"),
        (Euclidean(2), lambda q: (q, q[:, 0]), r"values as float64 of shape \(3,\)"),
        (Euclidean(2), lambda q: (q.sum(), q), r"values .* not float64 of shape \(\)"),
        (Euclidean(2), lambda q: (q[:, :1], q), r"values .* not float64 of shape \(3, 1\)"),
        (Euclidean(2), lambda q: (1j * q[:, 0], q), "values .* not complex128"),
        (Euclidean(2), lambda q: (q[:, 0], None), "gradients .* not NoneType"),
        (Euclidean(2), lambda q: (q[:, 0], q.tolist()), "gradients .* not list"),
        (Euclidean(2), lambda q: (q[:, 0], q[0]), r"gradients as float64 of shape \(3, 2\)"),
        (Euclidean(2), lambda q: (q[:, 0], 1j * q), "gradients .* not complex128"),
        (Euclidean(2), lambda q: (q[:, 0], q > 0), "gradients .* not bool"),
        (Positive(2), lambda q: (q[:, 0], q.sum(axis=0)), r"shape \(3, 2\)"),
        (Positive(2), lambda q: (q[:, 0], None), "gradients like the points"),
        (PAIR, lambda q: (q.a[:, 0], {"a": q.a}), "the parts"),
        (PAIR, lambda q: (q.a[:, 0], np.concatenate(q, axis=1)), "the parts"),
        (PAIR, lambda q: (q.a[:, 0], (q.a.sum(axis=0), q.b)), r"'a' .* shape \(3, 2\)"),
        (Euclidean(2), lambda q: (q[:, 0], np.nan * q), "not finite"),
    ],
)
def test_a_bad_result_is_refused_by_name(space, result, words):
    with pytest.raises(gh.InputError, match=words):
        short_run(gh.Target(space, value_and_grad=result))


def tilt_in_float32(q, offset=0.0):
    """-2 q₀, and a pull along the normal to a sphere, whose rounding is not along that normal."""
    flat = q.reshape(len(q), -1).astype(np.float32)
    gradient = 100 * flat
    gradient[:, 0] -= 2
    return np.float32(offset) - 2 * flat[:, 0], gradient.reshape(q.shape)


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize(
    "space",
    [
        Sphere(3),
        Sphere(3, "rattle"),
        Stiefel(3, 2),
        Implicit(lambda q: q @ q - 1, [1.0, 0, 0], measure="conditional"),
    ],
    ids=["sphere", "rattle", "stiefel", "implicit"],
)
def test_a_constrained_chain_with_float32_results_moves_and_is_right(space, method):
    """In each space, the first coordinate is that of a von Mises-Fisher point in R³."""
    target = gh.Target(space, value_and_grad=tilt_in_float32)
    small_steps = {
        "hmc": gh.HMC(steps=5, length=0.75),
        "nuts": gh.NUTS(step_size=0.15, max_depth=3),
    }
    run = gh.sample(target, draws=1, warmup=14, chains=500, seed=1, method=small_steps[method])
    assert run.stats["acceptance_rate"].mean() > 0.95
    assert space.distance(run.draws).max() < 1e-12
    first = run.draws.reshape(500, -1)[:, 0]
    assert_agrees(
        gh.Estimate(first.mean(), first.std() / 500**0.5, 0.5, 500), 1 / np.tanh(2) - 0.5, 0.025
    )


def test_float32_values_too_large_for_the_accept_test_are_refused():
    target = gh.Target(Sphere(3), value_and_grad=lambda q: tilt_in_float32(q, 1e7))
    with pytest.raises(gh.InputError, match="add them up in float64"):
        short_run(target)
    with pytest.raises(gh.InputError, match="add them up in float64"):
        gh.Transition(target, FIXED["hmc"])(np.array([0.0, 0, 1]))


def test_coarse_values_are_refused_even_if_another_term_cancels_them():
    terms = [lambda q: tilt_in_float32(q, 1e7), lambda q: (np.full(len(q), -1e7), 0 * q)]
    with pytest.raises(gh.InputError, match="add them up in float64"):
        short_run(gh.Target(Sphere(3), value_and_grad=terms))


@pytest.mark.parametrize("chains", [1, 300])
def test_chains_on_arrays_get_the_numbers_of_a_plain_stream(chains):
    streams = ArrayStreams(open_device("cpu"), chains, 2**40 + 5, lambda x: x)
    for trajectory in (0, 1, 2, 3, 1024, 2):
        served, plain = streams.at(trajectory), Stream(2**40 + 5, np.arange(chains), trajectory)
        for index in (0, 1, 2, 3, 1023, 1024, 1):
            for purpose in (Purpose.STATE, Purpose.DOUBLING):
                found = served.uniforms(purpose, index)
                np.testing.assert_array_equal(found, plain.uniforms(purpose, index))
        common = served._replace(chain=0).uniform(Purpose.LENGTH)
        assert common == plain.uniform(Purpose.LENGTH)[0]
        for count in (1, 8, 75):
            found = served.normals(Purpose.MOMENTUM, count)
            np.testing.assert_allclose(found, plain.normals(Purpose.MOMENTUM, count), atol=1e-14)
