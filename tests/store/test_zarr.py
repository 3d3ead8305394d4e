import numpy as np
import pytest
import tensorstore as ts

from jaxdata import DataError
from jaxdata.store.format import zarr
from jaxdata.store.io.location import Location
from tests.servers import folder_answer, serving

VALUES = np.random.default_rng(0).integers(0, 1 << 40, 10_050)
VALUES[2000:4000] = 0
LAYOUT = zarr.metadata([len(VALUES)], "int64", 100, 20, compress=True)
ROWS = np.array([10_049, 3, 2500, 3, 7777])


@pytest.fixture
def location(tmp_path):
    zarr.write(Location(tmp_path), "a", LAYOUT, VALUES)
    return Location(tmp_path)


def test_any_zarr_reader_opens_what_is_written(location):
    array = ts.open({"driver": "zarr3", "kvstore": f"file://{location}/a/", "fill_missing_data_reads": False}).result()
    np.testing.assert_equal(array.read().result(), VALUES)
    zarr.check_metadata(location, "a", LAYOUT)
    with pytest.raises(DataError, match=r"zarr\.json.*uint64"):
        zarr.check_metadata(location, "a", LAYOUT | {"data_type": "uint64"})


def test_slices_and_rows_are_read_and_rows_fetch_only_their_chunks(location):
    with serving(folder_answer(location.folder)) as server:
        for rows in (slice(1999, 4001), slice(None), ROWS):
            for each in (location, Location(server.url)):
                server.requests.clear()
                np.testing.assert_equal(zarr.read(each, "a", LAYOUT, rows), VALUES[rows])
    spans = [request.headers["Range"].removeprefix("bytes=").split("-") for request in server.requests]
    assert sum(int(last) - int(first) for first, last in spans) < 4 * (800 + 400)


@pytest.mark.parametrize("rows", [slice(0, 10), ROWS])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
        lambda data: data[:-324] + b"\xff" * 16 + data[-308:],
    ],
)
def test_damage_is_an_error_that_names_the_array(location, rows, damage):
    location.write("a/c/0", damage(location.read("a/c/0")))
    with pytest.raises(DataError, match=f"{location}/a"):
        zarr.read(location, "a", LAYOUT, rows)
