"""Prompts through templates, `decode` on batches and `allowed` under `jax.jit`."""

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.fields import join_loss
from jaxdata.layouts import ApplyLayout
from tests.fixtures import clips, write

FIELDS = {"text": {"kind": "tokens", "size": 1000}, "codes": {"kind": "codes", "width": 3, "size": 16}}
ROWS = clips(5, frames=(1, 9), codebooks=3, size=16)
CODES = {
    "interleaved": {"offset": 2000},
    "flat": {"offset": 2000, "pattern": "flat", "stride": 20},
    "delayed": {"pattern": "delayed", "order": [2, 0, 1], "before": 16, "end": 17, "after": 18},
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return jaxdata.open(write(tmp_path_factory.mktemp("generation"), ROWS, FIELDS))


def layout_of(dataset, name):
    parts = (
        [{"text": "text"}, {"codes": "codes"} | CODES[name], {"tokens": 1999}] if name != "text" else [{"text": "text"}]
    )
    return ApplyLayout({"parts": parts}, dataset)


@pytest.mark.parametrize("name", CODES)
def test_decode_takes_a_batch_padded_or_not(dataset, name):
    layout, array = layout_of(dataset, name), "audio_codes" if name == "delayed" else "input_ids"
    generated = [layout(row)[array][len(row["text"]) :] for row in ROWS]
    padded = np.stack([np.pad(each, [(0, 40 - len(each)), (0, 0)][: each.ndim]) for each in generated])
    for batch in (generated, padded, padded.tolist(), {array: padded}):
        assert [codes.tolist() for codes in layout.decode(batch)] == [row["codes"].tolist() for row in ROWS]
    with pytest.raises(jaxdata.ConfigError, match="or a batch of them"):
        layout.decode(padded[None])


@pytest.mark.parametrize("name", [*CODES, "text"])
def test_allowed_works_under_jit_and_for_many_positions(dataset, name):
    jax = pytest.importorskip("jax")
    layout = layout_of(dataset, name)
    expected = np.stack([layout.allowed(position) for position in range(7)])
    traced = jax.jit(layout.allowed)
    np.testing.assert_array_equal(np.stack([traced(position) for position in range(7)]), expected, strict=True)
    np.testing.assert_array_equal(traced(np.arange(7)), expected, strict=True)
    np.testing.assert_array_equal(layout.allowed(np.arange(7)), expected, strict=True)


def test_allowed_is_what_can_stand_at_a_position(dataset):
    def ids(name, position):
        return np.argwhere(layout_of(dataset, name).allowed(position)).tolist()

    assert ids("interleaved", 3) == [[token] for token in (1999, *range(2000, 2016))]
    assert ids("interleaved", 4) == [[token] for token in range(2016, 2032)]
    assert ids("flat", 0) == [[2000 + 20 * k + code] for k in range(3) for code in range(16)]
    assert ids("delayed", 1) == [
        *([0, value] for value in (*range(16), 17, 18)),
        *([1, code] for code in range(16)),
        [2, 16],
    ]


def test_a_chats_prompt_ends_before_its_last_reply_or_is_the_whole_of_it(tmp_path):
    rows = [
        {"id": "answered", "text": join_loss(np.arange(1, 9), np.array([0, 1, 1, 0, 0, 1, 1, 0]))},
        {"id": "open", "text": join_loss(np.arange(1, 4), np.zeros(3))},
    ]
    dataset = jaxdata.open(write(tmp_path, rows, {"text": {"kind": "tokens", "has_loss": True}}))
    prompts = [ApplyLayout("text", dataset).prompt(example)["inputs"].tolist() for example in dataset]
    assert prompts == [[1, 2, 3, 4, 5], [1, 2, 3]]


@pytest.mark.parametrize(
    ("template", "given"), [("Say: {text}!", "hi"), ("[{speaker}]{text}", {"speaker": "Ann", "text": "hi"})]
)
def test_a_prompt_is_what_the_model_saw_in_training(tmp_path, template, given):
    fields = {
        "text": {"kind": "text", "template": template},
        "codes": {"kind": "codes", "codebook_size": 8, "axes": "frames_first"},
    }
    rows = [{"text": "hi", "speaker": "Ann", "codes": np.ones((3, 2), int)}]
    converters.convert({"source": iter(rows), "output": str(tmp_path), "tokenizer": "bytes", "fields": fields})
    dataset = jaxdata.open(tmp_path)
    layout = ApplyLayout({"parts": [{"text": "text"}, {"codes": "codes", "offset": 300}]}, dataset)
    assert layout.prompt(given)["input_ids"].tolist() == dataset[0]["text"].tolist()
    assert len(dataset[0]["text"]) > len("hi")


def test_the_prompt_of_a_choice_has_the_option_that_holds_the_audio(dataset):
    options = [[{"tokens": 1}, {"text": "text"}], [{"tokens": 2}, {"codes": "codes", "offset": 2000}]]
    layout = ApplyLayout({"parts": [{"text": "text"}, {"choice": options}]}, dataset)
    assert layout.prompt({"text": [7]})["input_ids"].tolist() == [7, 2]
    conditional = ApplyLayout({"parts": [{"text": "text"}, options[1][1] | {"when": "text"}]}, dataset)
    with pytest.raises(jaxdata.DataError, match="conditions fail"):
        conditional.prompt({"text": []})
