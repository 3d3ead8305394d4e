"""Values that run along a field stay with their labels. Here each value tells which token or code it belongs to."""

import numpy as np
import pytest

import jaxdata
from tests.fixtures import clips, write
from tests.runs import pipeline

FIELDS = {
    "text": {"kind": "tokens", "size": 1000},
    "codes": {"kind": "codes", "width": 3, "size": 64},
    "latents": {"kind": "latents", "width": 2},
    "weights": {"kind": "array", "per": "text"},
    "top": {"kind": "array", "per": "text", "dtype": "float16", "width": 9},
    "top_ids": {"kind": "array", "per": "text", "dtype": "int32", "width": 2},
    "pitch": {"kind": "array", "per": "codes", "dtype": "uint8"},
    "energy": {"kind": "array", "per": "latents"},
    "loose": {"kind": "array"},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, rows = np.random.default_rng(0), clips(40, frames=(1, 12), codebooks=1, size=63)
    for row in rows:
        text, codes = rng.integers(1, 900, rng.integers(1, 40)), row["codes"] + 1
        row |= {"text": text, "weights": text / 4, "top": text[:, None] + np.arange(9), "top_ids": np.c_[text, -text]}
        row |= {"codes": np.tile(codes, 3), "pitch": codes, "latents": np.tile(codes, 2), "energy": codes, "loose": [1]}
    return write(tmp_path_factory.mktemp("along"), rows, FIELDS)


@pytest.mark.parametrize("labels", ["shifted", "unshifted"])
@pytest.mark.parametrize(
    ("mode", "too_long"),
    [("pack", "split"), ("pad", "split"), ("bucket", "split"), ("pack", "truncate"), ("stream", "error")],
)
def test_values_stay_with_the_labels_of_a_text(path, mode, too_long, labels):
    layout = {"name": "text", "eos": 999, "labels": labels, "along": {"weights": 1, "top": None, "top_ids": None}}
    run, seen = pipeline(path, layout=layout, mode=mode, length=13, too_long=too_long), 0
    for batch in run.host_batches():
        targets = batch["targets"]
        text = np.where((targets > 0) & (targets != 999), targets, 0)
        assert (batch["weights"].dtype, batch["top"].dtype, batch["top_ids"].dtype) == ("float32", "float16", "int32")
        np.testing.assert_array_equal(batch["weights"], np.where(targets == 999, 1, text / 4))
        np.testing.assert_array_equal(batch["top"], (text[..., None] + np.arange(9)) * (text[..., None] > 0))
        np.testing.assert_array_equal(batch["top_ids"], np.stack([text, -text], -1))
        seen += (text > 0).sum()
    assert seen > 300


@pytest.mark.parametrize(
    "keys", [{"pattern": "interleaved"}, {"pattern": "flat"}, {"pattern": "parallel"}, {"pattern": "delayed"}]
)
@pytest.mark.parametrize("config", [{}, {"crop": 4}, {"too_long": "split", "length": 11}, {"transform": True}])
def test_values_stay_with_the_labels_of_codes_in_any_pattern(path, keys, config):
    in_tokens = keys["pattern"] in ("interleaved", "flat")
    part = {"codes": "codes"} | keys | ({"offset": 100, "stride": 0} if in_tokens else {})
    layout = {"parts": [{"tokens": 5, "loss": False}, part], "labels": "shifted", "along": ["pitch"]}
    run = pipeline(path, layout=layout, **{key: value for key, value in config.items() if key != "transform"})
    if "transform" in config:
        run = jaxdata.Pipeline.from_config(
            run.config.model_dump(exclude_unset=True) | {"layout": layout}, transform=lambda example, _: example
        )
    for batch in run.host_batches():
        expected = np.maximum(batch["labels"] - 100 if in_tokens else batch["audio_labels"], 0)
        np.testing.assert_array_equal(batch["pitch"], expected[..., 0] if keys["pattern"] == "parallel" else expected)
    assert batch["pitch"].any()


def test_values_follow_a_text_through_interleaving_turns_and_fim(path):
    both = {
        "interleave": [{"fim": "text", "tokens": [991, 992, 993]}, {"codes": "codes", "offset": 2000}],
        "ratio": [2, 3],
    }
    run = pipeline(
        path, layout={"parts": [{"repeat": [both]}], "along": "weights"}, context={"by": "group", "turns": 1}
    )
    for batch in run.host_batches():
        labels = batch["labels"]
        np.testing.assert_array_equal(batch["weights"], np.where((labels > 0) & (labels < 990), labels / 4, 0))


def test_without_labels_a_value_belongs_to_its_own_position(path):
    batch = pipeline(path, layout={"name": "latent", "text": None, "normalize": False, "along": ["energy"]}).batch_at(0)
    np.testing.assert_array_equal(batch["energy"], batch["latents"][..., 0])


def test_a_source_without_the_field_needs_a_value_for_its_labels(path):
    def sources(along):
        return [{"path": path, "weight": 1, "layout": {"name": "text", "along": each}} for each in (along, [])]

    with pytest.raises(jaxdata.ConfigError, match="only some have 'weights' along"):
        pipeline(*sources(["weights"]))
    batch = pipeline(*sources({"weights": 0.5}), source_ids=True).batch_at(0)
    targets = batch["targets"]
    np.testing.assert_array_equal(
        batch["weights"], np.where(batch["source_ids"] == 1, 0.5, targets / 4) * (targets > 0)
    )


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"name": "text", "along": ["weight"]}, "Did you mean 'weights'"),
        ({"name": "text", "along": ["codes"]}, "where it is codes"),
        ({"name": "text", "along": ["loose"]}, "without `per: FIELD`"),
        ({"name": "higgs_v3", "along": ["weights"]}, "no loss on 'text'"),
        ({"parts": [{"codes": "codes", "drop_repeats": "frame"}], "along": ["pitch"]}, "drops or joins frames"),
    ],
)
def test_a_field_that_cannot_go_along_is_refused(path, layout, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(path, layout=layout)


def test_one_example_must_have_a_value_for_each_token_but_a_prompt_needs_none(path):
    layout = pipeline(path, layout={"name": "text", "along": ["weights"]}).layout
    assert layout({"text": [4, 5, 6], "weights": [1, 2, 3]})["weights"].tolist() == [2, 3]
    assert {name: array.tolist() for name, array in layout.prompt({"text": [4, 5]}).items()} == {"inputs": [4, 5]}
    with pytest.raises(jaxdata.DataError, match="has 2 values of 'weights' for the 3 of 'text'"):
        layout({"text": [4, 5, 6], "weights": [1, 2]})
