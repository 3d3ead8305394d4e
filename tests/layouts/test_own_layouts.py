import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdata
from jaxdata.layouts import ApplyLayout, Codes, Layout, Text, Tokens
from tests.fixtures import clips, write
from tests.runs import assert_same, pipeline, unpack

WIDTH, SIZE = 3, 70_000
FIELDS = {"text": {"kind": "tokens", "size": 1000}, "codes": {"kind": "codes", "width": WIDTH, "size": SIZE}}
ROWS = {row["id"]: row for row in clips(25, frames=(1, 7), codebooks=WIDTH, size=SIZE)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("own"), list(ROWS.values()), FIELDS)


def rows_of(part, example):
    """(token, codes, which codes are labels) for each row of a part, in Python lists."""
    blank, codes = ([-7] * WIDTH, [False] * WIDTH), example["codes"].tolist()
    if "tokens" in part:
        return [(token, *blank) for token in part["tokens"]]
    if "text" in part:
        return [(token, *blank) for token in example["text"].tolist()]
    if part["pattern"] in ("interleaved", "flat"):
        cells = [(t, k) for t in range(len(codes)) for k in range(WIDTH)]
        cells.sort(key=lambda cell: cell[::-1] if part["pattern"] == "flat" else cell)
        return [(part["offset"] + SIZE * k + codes[t][k], *blank) for t, k in cells]
    delays, frames = part.get("delays", [0] * WIDTH), codes + [[part["end"]] * WIDTH] * (part["end"] is not None)
    rows = []
    for row in range(len(frames) + max(delays)):
        inside = [0 <= row - delay < len(frames) for delay in delays]
        cells = [frames[row - d][k] if inside[k] else -1 if row < d else -2 for k, d in enumerate(delays)]
        rows.append((11 if row < len(codes) else part.get("tail_token", 11), cells, inside))
    return rows


block = {"codes": st.just("codes"), "end": st.none() | st.just(-3), "token": st.just(11), "loss": st.booleans()}
delayed = {"pattern": st.just("delayed"), "before": st.just(-1), "after": st.just(-2), "tail_token": st.just(12)}
delayed["delays"] = st.lists(st.integers(0, 9), min_size=WIDTH, max_size=WIDTH)
blocks = st.fixed_dictionaries(block | {"pattern": st.just("parallel")}) | st.fixed_dictionaries(block | delayed)
others = st.one_of(
    st.fixed_dictionaries({"tokens": st.lists(st.integers(0, 9), max_size=3), "loss": st.booleans()}),
    st.fixed_dictionaries({"text": st.just("text"), "loss": st.booleans()}),
    st.fixed_dictionaries(
        {
            "codes": st.just("codes"),
            "pattern": st.sampled_from(["interleaved", "flat"]),
            "offset": st.just(2000),
            "loss": st.booleans(),
        }
    ),
)


@given(
    parts=st.tuples(blocks, st.lists(others | blocks, min_size=1, max_size=4)).flatmap(
        lambda each: st.permutations([each[0], *each[1], {"tokens": [5], "loss": True}])
    ),
    shifted=st.booleans(),
    drop_last=st.booleans(),
    joined=st.tuples(st.booleans(), st.booleans()),
    mode=st.sampled_from(["pack", "pad"]),
)
def test_any_layout_equals_a_row_by_row_model_of_it(path, parts, shifted, drop_last, joined, mode):
    arrays = {"x": "tokens+codes"} if joined[0] else {"x0": "tokens", "x": "codes"}
    arrays |= {"y": "token_labels+code_labels"} if joined[1] else {"y0": "token_labels", "y": "code_labels"}
    layout = {"parts": parts, "arrays": arrays, "labels": "shifted" if shifted else "unshifted"}
    run = pipeline(path, layout=layout | {"drop_last": drop_last, "audio_pad": -7, "pad": 99}, mode=mode, length=120)

    def whole(arrays, name):
        return (
            np.concatenate([arrays[f"{name}0"][..., None], arrays[name]], axis=-1)
            if f"{name}0" in arrays
            else arrays[name]
        )

    for segment, found in unpack(run):
        inputs, labels = [], []
        for part in parts:
            for token, codes, inside in rows_of(part, ROWS[segment.id]):
                inputs.append([token, *codes])
                labels.append(
                    [
                        each if part["loss"] and keep else -100
                        for each, keep in zip(inputs[-1], [True, *inside], strict=True)
                    ]
                )
        if shifted:
            labels = [*labels[1:], [-100] * (1 + WIDTH)]
        elif mode == "pack":
            labels[0] = [-100] * (1 + WIDTH)
        assert segment.positions == len(inputs) - drop_last
        assert whole(found, "x").tolist() == inputs[: segment.positions]
        assert whole(found, "y").tolist() == labels[: segment.positions]
    batch = run.batch_at(0)
    assert (whole(batch, "x")[batch["segment_ids"] == 0] == [99, -7, -7, -7]).all()
    assert (whole(batch, "y")[batch["segment_ids"] == 0] == -100).all()


def test_python_and_yaml_describe_the_same_layout(path):
    built = Layout(parts=[Tokens(1), Text("text"), Tokens([2]), Codes("codes", offset=1000), Tokens(3)], loss="audio")
    parts = [{"tokens": 1}, {"text": "text"}, {"tokens": [2]}, {"codes": "codes", "offset": 1000}, {"tokens": 3}]
    one, other = pipeline(path, layout=built), pipeline(path, layout={"parts": parts, "loss": "audio"})
    assert_same(one.batch_at(0), other.batch_at(0))
    iter(other.host_batches()).set_state(iter(one.host_batches()).get_state())
    for segment, arrays in unpack(one):
        prompt = len(ROWS[segment.id]["text"]) + 2
        assert (arrays["labels"][:prompt] == -100).all()
        np.testing.assert_array_equal(arrays["labels"][prompt:], arrays["input_ids"][prompt:])


def test_flat_codes_decode(path):
    transform = ApplyLayout(
        {"parts": [{"codes": "codes", "pattern": "flat", "offset": 10}, {"tokens": 3}]}, jaxdata.open(path)
    )
    for row in ROWS.values():
        np.testing.assert_array_equal(transform.decode(transform(row)["input_ids"]), row["codes"])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"parts": [{"txet": "text"}]}, "Did you mean 'text'"),
        ({"parts": [{"codes": "codes", "ofset": 1}]}, "Did you mean 'offset'"),
        ({"parts": [{"codes": "codes", "delays": [0, 1, 2]}]}, "`delays` does not apply"),
        ({"parts": [{"codes": "codes", "offset": 2**31 - 9}]}, "exceed int32"),
        ({"parts": [{"codes": "codes", "pattern": "delayed"}], "arrays": {"x": "tokens"}}, "channel `codes`.*no place"),
        ({"parts": [{"text": "text"}], "arrays": {"positions": "tokens"}}, "'positions' already"),
        ({"parts": [{"tokens": [1, 2]}]}, "only literals"),
    ],
)
def test_a_wrong_layout_is_refused(path, layout, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(path, layout=layout)


@pytest.mark.parametrize("codes", [np.zeros((4, 2), int), np.zeros(3, int), np.zeros((4, 3)), None])
def test_the_transform_refuses_an_example_of_another_shape(path, codes):
    with pytest.raises(jaxdata.DataError, match="field 'codes'"):
        ApplyLayout("higgs_v3", jaxdata.open(path))({"text": [1], "codes": codes})


@pytest.mark.parametrize("mode", ["pack", "pad", "bucket"])
@pytest.mark.parametrize("labels", ["shifted", "unshifted"])
def test_the_pieces_of_a_split_text_have_each_target_once(tmp_path, mode, labels):
    lengths = [1, 4, 5, 6, 7, 11, 12, 13, 40]
    rows = [{"id": str(n), "text": 100 * n + np.arange(n)} for n in lengths]
    path = write(tmp_path, rows, {"text": {"kind": "tokens"}})
    layout = {"parts": [{"tokens": 1, "loss": False}, {"text": "text"}, {"tokens": 2}], "labels": labels}
    found = {row["id"]: [] for row in rows}
    for segment, arrays in unpack(pipeline(path, layout=layout, mode=mode, length=6, too_long="split")):
        targets, inputs = arrays["labels"], arrays["input_ids"]
        # Each target comes with the token before it.
        pairs = zip(inputs, targets if labels == "shifted" else targets[1:], strict=False)
        found[segment.id] += [pair for pair in pairs if pair[1] != -100]
        assert labels == "shifted" or targets[0] == -100
    for n in lengths:
        tokens = [1, *range(100 * n, 101 * n), 2]
        expected = [(tokens[at], tokens[at + 1]) for at in range(n + 1)]
        assert sorted(found[str(n)]) == expected


def test_split_audio_comes_in_windows_that_each_have_their_markers(path):
    layout = {"parts": [{"tokens": 1}, {"codes": "codes", "offset": 10, "stride": 0}, {"tokens": 2}]}
    found = {id: [] for id in ROWS}
    for segment, arrays in unpack(pipeline(path, layout=layout, mode="pad", length=9, too_long="split", shuffle=False)):
        first, *codes, last = arrays["input_ids"].tolist()
        assert (first, last) == (1, 2) and len(codes) in (WIDTH, 2 * WIDTH)
        found[segment.id] += codes
    assert found == {id: (row["codes"].ravel() + 10).tolist() for id, row in ROWS.items()}
    with pytest.raises(jaxdata.ConfigError, match="cuts plain text, or audio without"):
        pipeline(path, layout="higgs_v3", length=9, too_long="split")
