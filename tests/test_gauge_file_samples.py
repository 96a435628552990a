"""Files that other programs wrote, which are not part of the repository."""

import json
import os
from pathlib import Path

import pytest
from gauge_files import encoded, link_trace
from helpers import plaquette

from gaugehmc.storage.formats import read_gauge
from manifolds import SU


@pytest.fixture
def samples():
    if "GAUGEHMC_TEST_DATA" not in os.environ:
        pytest.skip("GAUGEHMC_TEST_DATA does not name a folder of other programs' files")
    return Path(os.environ["GAUGEHMC_TEST_DATA"])


def test_files_of_other_programs_have_the_values_that_those_computed(samples):
    expected = json.loads((samples / "expected.json").read_text())
    assert expected
    for name, values in expected.items():
        given = {"shape": values["shape"], "group": SU(2)} if "bare" in name else {}
        links = read_gauge(samples / name, **given).links
        assert list(links.shape[:4]) == values["shape"]
        for key, mean in (("plaquette", plaquette(links)), ("link_trace", link_trace(links))):
            printed = 0.5 * 10.0 ** -len(str(values[key]).partition(".")[2])
            assert abs(mean - values[key]) < max(printed, 1e-6 if "f32" in name else 1e-12), name


def test_openqcds_open_field_lacks_its_last_time_links(samples):
    field = read_gauge(samples / "openqcd_open_8x8x8x8.cnfg")
    assert field.boundary == "open"
    assert 3 * plaquette(field.links) == pytest.approx(2.2997535600323, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "format", "start"),
    [
        ("openqcd_A.cnfg", "openqcd", 24),
        ("openqcd_open_8x8x8x8.cnfg", "openqcd", 24),
        ("milc_f32be_4x4x4x8.lat", "milc", 84),
        ("grid_A.3x3_f64.nersc", "nersc", -512 * 576),
    ],
)
def test_rewriting_another_programs_file_gives_its_bytes(samples, tmp_path, name, format, start):
    written = encoded(tmp_path, read_gauge(samples / name), format)
    assert written[start:] == (samples / name).read_bytes()[start:]
