"""Preference pairs against TRL's batches, and any layout as a pair against that layout on each half."""

import numpy as np
import pytest

import jaxdata
from jaxdata.fields import join_loss
from tests import oracle
from tests.fixtures import clips, write
from tests.layouts.test_golden import golden
from tests.runs import assert_same, joined, pipeline, unpack

CHAT = {"kind": "tokens", "has_loss": True, "holds_eos": True, "size": 50000}
CODES = {"kind": "codes", "width": 8, "size": 1024}


def halves(run):
    """Each example's segment, and the arrays of both of its halves under the same names."""
    sides = {name: array.side for name, array in run.description.arrays.items() if array.side}
    for segment, found in unpack(run, sides):
        first = {name: array for name, array in found.items() if not name.startswith("rejected_")}
        yield segment, first, {name: found[f"rejected_{name}"] for name in first}


@pytest.mark.parametrize("mode", ["pad", "pack", "bucket"])
def test_preference_equals_trl(tmp_path, mode):
    cases, rows = {case["name"]: case["expected"] for case in golden("dpo")["cases"]}, []
    for name, expected in cases.items():
        prompt, row = expected["trl_row"]["prompt_ids"], {"id": name}
        for half in ("chosen", "rejected"):
            ids = np.array(prompt + expected["trl_row"][f"{half}_ids"])
            row[half] = join_loss(ids, np.arange(len(ids)) >= len(prompt))
        rows.append(row)
    run = pipeline(write(tmp_path, rows, {"chosen": CHAT, "rejected": CHAT}), layout="preference", mode=mode, length=32)
    for segment, *both in halves(run):
        trl = {name: np.array(array) for name, array in cases[segment.id]["trl_batch"].items()}
        for found, ids, mask, has_loss in zip(
            both, trl["input_ids"], trl["attention_mask"], trl["completion_mask"], strict=True
        ):
            assert found["input_ids"].tolist() == ids[mask > 0].tolist()
            assert found["labels"].tolist() == np.where(has_loss, ids, -100)[mask > 0].tolist()
        prompt = run.layout.prompt(jaxdata.open(tmp_path).by_id(segment.id))
        assert prompt["input_ids"].tolist() == cases[segment.id]["trl_row"]["prompt_ids"]
        assert not any(name.startswith("rejected") for name in prompt)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    rows = clips(60, frames=(1, 20))
    for row, other in zip(rows, clips(60, seed=1, frames=(1, 20)), strict=True):
        row |= {"worse": other["codes"], "few": other["codes"][:, :2], "score": len(row["codes"]), "low": -1}
        row |= {"pitch": row["codes"][:, 0], "worse_pitch": other["codes"][:, 0]}
    fields = {"text": {"kind": "tokens"}, "codes": CODES, "worse": CODES, "few": CODES | {"width": 2}}
    fields |= {name: {"kind": "number", "dtype": "int64"} for name in ("score", "low")}
    fields |= {"pitch": {"kind": "array", "per": "codes"}, "worse_pitch": {"kind": "array", "per": "worse"}}
    return write(tmp_path_factory.mktemp("pairs"), rows, fields), {row["id"]: row for row in rows}


def test_both_halves_have_the_same_reference_and_row_on_any_number_of_hosts(speech):
    path, rows = speech
    layout = {"name": "higgs_v3", "pair": {"codes": "worse", "score": "low"}, "values": ["score"]}
    run = pipeline(path, layout=layout, reference="same_group", length=150)
    seen = list(halves(run))
    assert sorted(segment.id for segment, *_ in seen) == sorted(rows)
    for segment, first, second in seen:
        row, reference = rows[segment.id], rows[segment.reference]
        for found, codes in ((first, row["codes"]), (second, row["worse"])):
            for name, expected in oracle.higgs_v3(row["text"], codes, reference["text"], reference["codes"]).items():
                np.testing.assert_array_equal(found[name], expected, name)
        assert (first["score"], second["score"]) == (row["score"], -1)
    assert_same(joined([next(iter(run.host_batches(host, 2))) for host in range(2)]), run.batch_at(0))


def test_both_halves_have_the_same_earlier_turns_choices_and_sides(speech):
    path, rows = speech
    turn = [{"choice": [[{"tokens": 1}], [{"tokens": [2, 2]}]]}, {"codes": "codes", "first_codebooks": 1, "offset": 10}]
    layout = {
        "parts": [{"repeat": turn}],
        "sides": {"encoder": {"parts": [{"text": "text"}], "arrays": {"words": "tokens"}}},
    }
    layout |= {"pair": {"codes": "worse", "pitch": "worse_pitch"}, "along": ["pitch"]}
    run = pipeline(path, layout=layout, context={"by": "group", "turns": 2}, length=45)
    sides = {name: array.side for name, array in run.description.arrays.items() if array.side}
    assert set(sides.values()) == {"encoder", "rejected", "rejected_encoder"}
    for segment, found in unpack(run, sides):
        row = rows[segment.id]
        before = found["input_ids"][: -len(row["codes"])].tolist()
        assert found["rejected_input_ids"].tolist() == before + (row["worse"][:, 0] + 10).tolist()
        assert found["rejected_pitch"].tolist() == [0] * len(before) + row["worse_pitch"].tolist()
        assert found["words"].tolist() == found["rejected_words"].tolist() == row["text"].tolist()


@pytest.mark.parametrize(
    ("keys", "config", "message"),
    [
        ({"pair": {"code": "worse"}}, {}, "Did you mean 'codes'"),
        ({"pair": {"codes": "worst"}}, {}, "Did you mean 'worse'"),
        ({"pair": {"codes": "few"}}, {}, "its width is 2 and not 8"),
        ({"pair": {"codes": "worse"}, "along": ["pitch"]}, {}, "'pitch' runs along 'codes', and the second half reads"),
        ({"pair": {"codes": "worse"}}, {"crop": 4}, "crop"),
    ],
)
def test_a_pair_that_cannot_be_laid_out_is_refused(speech, keys, config, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(speech[0], layout={"name": "musicgen"} | keys, **config)
