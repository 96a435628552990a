import numpy as np
import pytest
import scipy.stats
from helpers import map_kernel

from gaugehmc.jit.cpu import Cpu
from gaugehmc.sampler.randomness import Purpose, Stream, philox

ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert philox(counter, key) == expected
    assert np.ravel(philox(tuple(np.array(counter)[:, None]), key)).tolist() == list(expected)


def test_normals_are_normal_and_every_part_of_the_key_decorrelates_them():
    sites = np.arange(100_000)
    stream = Stream(7, 0, 0, sites)
    others = [
        stream._replace(**change)
        for change in ({"seed": 7 + 2**32}, {"chain": 1}, {"trajectory": 1})
    ]
    columns = [
        s.normals(Purpose.MOMENTUM, 3) for s in (stream, *others, stream._replace(site=sites + 1))
    ]
    columns += [stream.normals(Purpose.START, 3), stream.normals(Purpose.MOMENTUM, 3, element=1)]
    normals = np.hstack(columns)
    assert scipy.stats.kstest(normals[:, :12].ravel(), "norm").pvalue > 1e-3
    for values in (normals, normals**2):
        correlations = np.corrcoef(values.T) - np.eye(values.shape[1])
        assert np.abs(correlations).max() < 4.5 / np.sqrt(len(sites))


@pytest.mark.parametrize("count", [3, 35])
def test_kernels_draw_the_same_numbers_as_numpy(count):
    def normals(site, seed):
        return Stream(seed, 2, 3, site[..., 0].astype(np.int64)).normals(Purpose.MOMENTUM, count)

    sites, seed = np.arange(50.0)[:, None], 2**63 - 1
    drawn = map_kernel("cpu", normals, sites, count, seed)
    np.testing.assert_allclose(drawn, normals(sites, seed), atol=1e-14)
    np.testing.assert_array_equal(map_kernel(Cpu(1, 1, 8), normals, sites, count, seed), drawn)
