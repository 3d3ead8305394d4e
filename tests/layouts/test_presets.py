import grain
import numpy as np
import pytest

import jaxdata
from jaxdata.layouts import ApplyLayout
from tests import oracle
from tests.fixtures import clips, write
from tests.runs import pipeline, unpack

SIDES = {"parler": {"prompt_input_ids": "prompt"}, "dia": {"input_ids": "encoder"}}


@pytest.fixture(scope="module", params=oracle.PRESETS)
def preset(request, tmp_path_factory):
    """A preset's name, its layout config, its oracle, and a dataset with repeated frames and extreme codes."""
    function, codebooks, size, options = oracle.PRESETS[request.param]
    rows = clips(120, seed=3, frames=(1, 45), codebooks=codebooks, size=size)
    for row in rows[::3]:
        row["codes"] = np.repeat(row["codes"], 2, axis=0)[:45]
        row["codes"][-1] = size - 1
    for row in rows:
        row["codes"][:, -1] |= row["codes"].max(axis=1) == 0  # for CSM, a frame of zeros is the end
    fields = {"text": {"kind": "tokens"}, "codes": {"kind": "codes", "width": codebooks, "size": size}}
    path = write(tmp_path_factory.mktemp(request.param), rows, fields, per_part=50)
    return request.param, {"name": request.param, **options}, function, path, {row["id"]: row for row in rows}


@pytest.mark.parametrize("mode", ["pad", "pack", "bucket"])
def test_batches_equal_the_oracle_and_the_planned_lengths(preset, mode):
    name, layout, function, path, rows = preset
    run = pipeline(path, layout=layout, mode=mode, length=400)
    seen = []
    for segment, arrays in unpack(run, SIDES.get(name, ())):
        expected = function(rows[segment.id]["text"], rows[segment.id]["codes"])
        if mode == "pack" and not run.layout.layout.shifted:
            expected["labels"] = expected["labels"].copy()
            expected["labels"][0] = -100
        for key, array in expected.items():
            np.testing.assert_array_equal(arrays[key], array, strict=True, err_msg=key)
        assert arrays["positions"].tolist() == list(range(segment.positions))
        seen.append(segment.id)
    assert sorted(seen) == sorted(rows)
    for batch in run.host_batches():
        padding = batch["segment_ids"] == 0
        assert (batch["labels"][padding] == -100).all() and not batch["positions"][padding].any()


def test_the_transform_equals_the_oracle_in_a_grain_pipeline(preset):
    _, layout, function, path, rows = preset
    source = jaxdata.open(path)
    laid_out = grain.MapDataset.source(source).map(ApplyLayout(layout, source))
    for row, arrays in zip(rows.values(), laid_out, strict=True):
        for key, array in function(row["text"], row["codes"]).items():
            np.testing.assert_array_equal(arrays[key], array, strict=True, err_msg=key)


def test_the_prompt_and_what_follows_it_decode_to_the_codes(preset):
    name, layout, _, path, rows = preset
    transform = ApplyLayout(layout, jaxdata.open(path))
    arrays = transform.layout.arrays or {}
    inputs = next((key for key, channel in arrays.items() if channel.endswith("codes")), "input_ids")
    for row in rows.values():
        whole, prompt = transform(row), transform.prompt({"text": row["text"]})
        assert "labels" not in prompt
        for key, array in prompt.items():
            np.testing.assert_array_equal(array, whole[key][: len(array)])
        expected = row["codes"]
        if name in ("kani", "orpheus"):
            compared = expected[:, : 4 if name == "kani" else 1]
            expected = expected[np.append(True, (compared[1:] != compared[:-1]).any(axis=1))]
        np.testing.assert_array_equal(transform.decode(whole[inputs][len(prompt[inputs]) :]), expected)


def test_higgs_references_equal_the_oracle(tmp_path):
    rows = {row["id"]: row for row in clips(200)}
    run = pipeline(write(tmp_path, list(rows.values())), reference="same_group")
    for segment, arrays in unpack(run):
        own, reference = rows[segment.id], rows[segment.reference]
        for key, array in oracle.higgs_v3(own["text"], own["codes"], reference["text"], reference["codes"]).items():
            np.testing.assert_array_equal(arrays[key], array)


def test_decoding_names_a_token_of_the_wrong_codebook(tmp_path):
    fields = {"text": {"kind": "tokens"}, "codes": {"kind": "codes", "width": 4, "size": 4032}}
    transform = ApplyLayout("kani", jaxdata.open(write(tmp_path, clips(2, codebooks=4), fields)))
    frame = [64410 + 4032 * k + 5 for k in range(4)]
    assert transform.decode([*frame, *frame[:2]]).tolist() == [[5, 5, 5, 5]]
    with pytest.raises(jaxdata.DataError, match="Token 5 is 64415, and codebook 1 has the tokens 68442 to 72473"):
        transform.decode([*frame, frame[0], *frame])
    with pytest.raises(jaxdata.DataError, match="follow the prompt"):
        transform.decode([64403, *frame])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("higs_v3", "Did you mean 'higgs_v3'"),
        ({"name": "higgs_v3", "code": "x"}, "Did you mean 'codes'"),
        ({"name": "higgs_v3", "codes": "code"}, r"(?s)Did you mean 'codes'.*code: \{kind: codes"),
        ({"name": "higgs_v3", "specials": {"<|tss|>": 1}}, r"Did you mean '<\|tts\|>'"),
        ({"name": "higgs_v3", "text": "codes"}, "where it is codes"),
        ({"name": "kani", "base": "x"}, "base: Input should be a valid integer"),
        ("kani", "is for 4 codebooks of 4032.*has 8 of 1024"),
        ("moss_local", r"(?s)text_after_reference: \{kind: text, tokenizer: NAME, template: "),
        (
            {"parts": [{"tokens": "<s>"}, {"text": "text"}, {"string": "?"}]},
            '(?s)without a tokenizer.*"<s>": ID, ".": .ID',
        ),
        ("latent", "latents field 'latents'"),
    ],
)
def test_a_preset_that_does_not_suit_the_data_says_why(tmp_path, layout, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(write(tmp_path, clips(3)), layout=layout)


def test_specials_replace_marker_ids_in_either_spelling(tmp_path):
    layout = {"name": "higgs_v3", "specials": {"tts": 1, "<|text|>": 2}}
    ids = pipeline(write(tmp_path, clips(1)), layout=layout).batch_at(0)["text_ids"][0]
    assert ids[:2].tolist() == [1, 2] and 151670 in ids
