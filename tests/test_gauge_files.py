"""Valid gauge files are read with the right links, however their writers chose to put them."""

import re
import struct
import tracemalloc

import numpy as np
import pytest
from gauge_files import (
    NAMES,
    SHAPE,
    assert_refused,
    decoded,
    encoded,
    lime_file,
    lime_records,
    milc_file,
    nersc_file,
    npy_file,
    random_links,
)
from helpers import plaquette
from numpy.testing import assert_allclose, assert_array_equal

from gaugehmc.lattice.gauge.field import GaugeField
from gaugehmc.storage.formats import read_gauge, write_gauge
from manifolds import SO, SU, U1, U

LINKS = random_links()


@pytest.mark.parametrize(("format", "precision"), [("nersc", 64), ("ildg", 32), ("npy", 64)])
@pytest.mark.parametrize("group", [U1(), SU(2), SU(3), SU(5), U(2), SO(3), SO(4)], ids=str)
def test_any_group_comes_back_as_it_was_stored(tmp_path, format, precision, group):
    links = random_links((3, 1, 2, 5), group)
    data = encoded(tmp_path, GaugeField(links, group), format, precision=precision)
    field = decoded(tmp_path, data)
    assert str(field.group) == str(group)
    assert field.links.dtype == links.dtype and field.links.flags.c_contiguous
    assert_array_equal(field.links, links if precision == 64 else links.astype(np.complex64))


@pytest.mark.parametrize("format", ["nersc", "npy"])
@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 4)])
def test_fewer_dimensions_come_back(tmp_path, format, shape):
    links = random_links(shape, SU(2))
    assert_array_equal(decoded(tmp_path, encoded(tmp_path, links, format)).links, links)


@pytest.mark.parametrize("format", ["nersc", "ildg", "openqcd", "npy"])
def test_open_boundaries_come_back(tmp_path, format):
    links = random_links(is_open=True)
    assert_array_equal(decoded(tmp_path, encoded(tmp_path, links, format)).links, links)


@pytest.mark.parametrize("format", ["nersc", "ildg"])
def test_twist_is_recorded_and_another_is_refused(tmp_path, format):
    data = encoded(tmp_path, GaugeField(LINKS, twist={"xy": 1, "tz": 1}), format)
    assert decoded(tmp_path, data).twist == {"xy": 1, "zt": 2}
    assert decoded(tmp_path, data, twist={"yx": 2, "zt": 2}).twist == {"xy": 1, "zt": 2}
    assert_refused(tmp_path, data, "twist is {'xy': 1, 'zt': 2}, not {'xy': 1}", twist={"xy": 1})


def test_caller_supplies_the_twist_that_a_file_lacks(tmp_path):
    data = encoded(tmp_path, GaugeField(LINKS, twist={"xy": 1}), "npy")
    assert decoded(tmp_path, data).twist == {}
    assert decoded(tmp_path, data, twist={"xy": 1}).twist == {"xy": 1}


@pytest.mark.parametrize("format", NAMES)
def test_another_shape_or_group_is_refused_naming_both(tmp_path, format):
    data = encoded(tmp_path, LINKS, format)
    group = SU(3, drift="cayley")
    assert decoded(tmp_path, data, shape=list(SHAPE), group=group).group is group
    assert_refused(tmp_path, data, "2x4x2x6, not 4x2x2x6", shape=(4, 2, 2, 6))
    assert_refused(tmp_path, data, "SU(3), not SU(2)", group=SU(2))


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("sites", [1, 5, 17, 50])
def test_slab_size_changes_nothing(tmp_path, monkeypatch, format, sites):
    links = random_links(is_open=format != "milc")
    data = encoded(tmp_path, links, format)
    whole = decoded(tmp_path, data).links
    monkeypatch.setattr("gaugehmc.parallel.slabs.SLAB_BYTES", 576 * sites)
    assert_array_equal(decoded(tmp_path, data).links, whole)
    assert_array_equal(decoded(tmp_path, encoded(tmp_path, links, format)).links, whole)


@pytest.mark.parametrize("format", NAMES)
def test_reading_takes_no_second_copy_even_of_a_huge_time_slice(tmp_path, monkeypatch, format):
    monkeypatch.setattr("gaugehmc.parallel.slabs.SLAB_BYTES", 100_000)
    links = np.broadcast_to(np.eye(3, dtype=complex), (16, 16, 16, 2, 4, 3, 3))
    write_gauge(tmp_path / "field", links, format)
    tracemalloc.start()
    read_gauge(tmp_path / "field")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert links.nbytes < peak < 1.4 * links.nbytes


@pytest.mark.parametrize(
    ("dtype", "stated"),
    [
        (">c16", "IEEE64BIG"),
        ("<c16", "IEEE64LITTLE"),
        ("<c8", "IEEE32LITTLE"),
        *[(order + "c8", stated) for order in "<>" for stated in ("IEEE32", None)],
        *[(order + "c16", stated) for order in "<>" for stated in ("IEEE64", None)],
    ],
)
def test_nersc_byte_order_and_precision_are_found_where_unstated(tmp_path, dtype, stated):
    data = nersc_file(LINKS, dtype, FLOATING_POINT=stated)
    assert_array_equal(decoded(tmp_path, data).links, LINKS.astype(dtype))


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_last_row_is_reconstructed(tmp_path, n):
    links = random_links(group=SU(n), is_open=True)
    for data in (nersc_file(links, rows=n - 1), lime_file(lime_records(links, rows=n - 1))):
        assert_allclose(decoded(tmp_path, data).links, links, rtol=0, atol=1e-13)


HEADER_EDITS = {
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "lower case": str.lower,
    "title case": str.title,
    "no spaces": lambda text: text.replace(" ", ""),
    "stray spaces": lambda text: re.sub("(?m)^(.+)$", "  \\1 \t", text).replace("=", "\t=\xa0 "),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "a comment": lambda text: text.replace("\n", "\n# β = 6, by Jürgen\n", 1),
    "colons": lambda text: text.replace(" =", ":"),
    "0x": lambda text: text.replace("CHECKSUM = ", "CHECKSUM = 0x"),
}


@pytest.mark.parametrize("edit", HEADER_EDITS.values(), ids=HEADER_EDITS)
def test_nersc_header_as_people_save_it_is_read_and_still_verified(tmp_path, edit):
    def edited(**values):
        data = nersc_file(LINKS, FLOATING_POINT="IEEE64BIG", TWIST="xy:1", **values)
        return edit(data[: -LINKS.nbytes].decode()).encode() + data[-LINKS.nbytes :]

    field = decoded(tmp_path, edited(PLAQUETTE=f"{plaquette(LINKS):.5e}"))
    assert_array_equal(field.links, LINKS)
    assert field.twist == {"xy": 1}
    assert_refused(tmp_path, edited(PLAQUETTE=0.5), "plaquette")
    assert_refused(tmp_path, edited(CHECKSUM=1), "checksum")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_links_that_begin_with_a_line_feed_are_not_taken_for_header(tmp_path, line_end):
    links = LINKS.copy()
    links.reshape(-1).view(np.uint8)[0] = ord("\n")
    data = nersc_file(links, "<c16")
    data = data[: -links.nbytes].replace(b"\n", line_end) + data[-links.nbytes :]
    assert_array_equal(decoded(tmp_path, data).links, links)


def test_files_without_checksums_are_read(tmp_path):
    records, milc = lime_records(LINKS, ">c8"), milc_file(LINKS)
    del records["scidac-checksum"]
    nersc = nersc_file(LINKS, ">c8", CHECKSUM=None)
    for data in (nersc, lime_file(records), milc[:88] + bytes(8) + milc[96:]):
        assert_array_equal(decoded(tmp_path, data).links, LINKS.astype(np.complex64))


@pytest.mark.parametrize("dtype", [">c16", "<c16", ">c8", "<c8"])
def test_lime_records_may_be_unknown_disordered_and_ill_formed(tmp_path, dtype):
    records = dict(reversed(lime_records(LINKS, dtype).items())) | {"private": b"\xff<lx>9"}
    xml = records["ildg-format"].replace(b">", b" >\n ").removesuffix(b"</ildgFormat >\n ")
    records["ildg-format"] = b"\n<?xml & \xe9 <!-- <lx>9</lx> -->" + xml + b"\0"
    records["scidac-record-xml"] = b"<usqcdInfo><plaq>0.000e+00</plaq><linktr></linktr>"
    assert_array_equal(decoded(tmp_path, lime_file(records)).links, LINKS.astype(dtype))


def test_ildg_record_that_names_no_field_means_su3(tmp_path):
    data = lime_file(lime_records(LINKS)).replace(b"<field>su3gauge</field>", b" " * 23)
    assert_array_equal(decoded(tmp_path, data).links, LINKS)


@pytest.mark.parametrize("dtype", [">c16", "<c8"])
def test_bare_lime_needs_a_shape_and_a_group(tmp_path, dtype):
    data = lime_file({"ildg-binary-data": lime_records(LINKS, dtype)["ildg-binary-data"]})
    assert_array_equal(decoded(tmp_path, data, shape=SHAPE, group=SU(3)).links, LINKS.astype(dtype))
    assert_refused(tmp_path, data, "shape and group")
    assert_refused(tmp_path, data, "its group,", shape=SHAPE)
    assert_refused(tmp_path, data, "SU(4) on 2x4x2x6", shape=SHAPE, group=SU(4))


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("has_list", [False, True])
def test_milc_is_read_in_either_byte_order_and_site_order(tmp_path, rng, byte_order, has_list):
    data = milc_file(LINKS, byte_order, rng.permutation(96).tolist() if has_list else ())
    assert_array_equal(decoded(tmp_path, data).links, LINKS.astype(np.complex64))


def test_openqcd_has_the_eight_links_of_each_odd_site(tmp_path):
    stored = []
    for t, x, y, z in np.ndindex(SHAPE[3], *SHAPE[:3]):
        for mu in (3, 0, 1, 2) if (t + x + y + z) % 2 else ():
            stored += [LINKS[x, y, z, t, mu], np.roll(LINKS, 1, mu)[x, y, z, t, mu]]
    header = struct.pack("<4id", SHAPE[3], *SHAPE[:3], 3 * plaquette(LINKS))
    assert_array_equal(decoded(tmp_path, header + np.array(stored, "<c16").tobytes()).links, LINKS)


def with_site_field(shape, order="C"):
    records = np.zeros(
        shape, [("phi", "f4", 3), ("links", "c16", LINKS.shape[len(shape) :])], order
    )
    records["links"] = LINKS
    return records


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(LINKS),
        LINKS.astype(">c16"),
        with_site_field(()),
        with_site_field(SHAPE),
        with_site_field(SHAPE, "F"),
    ],
    ids=["fortran", "big-endian", "one record", "a record a site", "fortran records"],
)
def test_npy_is_read_in_any_layout(tmp_path, monkeypatch, array):
    monkeypatch.setattr("gaugehmc.parallel.slabs.SLAB_BYTES", 3000)
    links = decoded(tmp_path, npy_file(array)).links
    assert_array_equal(links, LINKS)
    assert links.flags.c_contiguous and links.dtype == complex
