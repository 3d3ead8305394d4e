import pickle

import numpy as np
import pydantic
import pytest

import jaxdata
from jaxdata.fields import KINDS, ArrayField, Field, join_loss, split_loss
from jaxdata.store.reading.snapshot import Snapshot
from tests.fixtures import write


def test_a_field_is_an_instance_of_its_kind_however_it_is_made():
    for name, kind in KINDS.items():
        made = Field(kind=name)
        copies = made, Field.model_validate({"kind": name}), pickle.loads(pickle.dumps(made))
        assert all(type(each) is kind and each == made for each in copies)


def test_a_manifest_that_names_a_module_as_a_kind_imports_nothing():
    with pytest.raises(pydantic.ValidationError, match=r"unknown kind 'antigravity:Kind'.*Known: array, audio"):
        Field.model_validate({"kind": "antigravity:Kind"})


def test_arrays_keep_their_type_and_shape_in_a_column_group_of_their_own(tmp_path):
    specs = {
        "text": {"kind": "tokens"},
        "weights": {"kind": "array", "per": "text", "dtype": "float64"},
        "top": {"kind": "array", "per": "text", "dtype": "int8", "width": 3},
    }
    rows = [{"id": str(n), "text": range(n), "weights": np.arange(n) / 4, "top": -np.ones((n, 3))} for n in (3, 0, 1)]
    dataset = jaxdata.open(write(tmp_path, rows, specs))
    assert isinstance(dataset.fields["top"], ArrayField) and len(Snapshot(tmp_path).manifest.column_groups) == 3
    for row, example in zip(rows, dataset, strict=True):
        np.testing.assert_array_equal(example["weights"], np.float32(row["weights"]), strict=True)
        np.testing.assert_array_equal(example["top"], np.int8(row["top"]), strict=True)


def test_a_loss_mask_survives_among_the_ids_also_for_the_id_0():
    ids, loss = np.uint16([0, 0, 65535, 7]), np.array([True, False, False, True])
    assert join_loss(ids, loss).tolist() == [0, -1, -65536, 7]
    np.testing.assert_equal(split_loss(join_loss(ids, loss)), (ids, loss))
