"""Random layouts of nested parts, against a model of them that builds each position in Python."""

import collections
import itertools

import numpy as np
import pytest

import jaxdata
from jaxdata.layouts import ApplyLayout
from tests.fixtures import clips, write
from tests.runs import assert_same, joined, pipeline, unpack

SIZE, BLANK, PAD = 16, -7, 99
FIELDS = {
    "text": {"kind": "tokens", "size": 1000},
    "codes": {"kind": "codes", "width": 4, "size": SIZE},
    "half": {"kind": "codes", "width": 2, "size": SIZE},
    "chat": {"kind": "tokens", "size": 1000, "has_loss": True},
}
Position = collections.namedtuple("Position", "token codes token_label code_labels")
NO_CODES, NO_LABELS = [BLANK] * 4, [-100] * 4


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, rows = np.random.default_rng(0), clips(16, speakers=4, frames=(1, 13), codebooks=4, size=SIZE)
    for row in rows:
        row["codes"] = np.repeat(row["codes"], rng.integers(1, 3, len(row["codes"])), axis=0)
        row["half"] = rng.integers(0, SIZE, (rng.integers(1, 9), 2))
        tokens = rng.integers(0, 1000, rng.integers(1, 9))
        row["chat"] = np.where(rng.random(len(tokens)) < 0.5, tokens, ~tokens)
    return write(tmp_path_factory.mktemp("nested"), rows, FIELDS), {row["id"]: row for row in rows}


def simple_part(rng):
    delays = rng.integers(0, 4, 4).tolist()
    parts = [
        {"tokens": rng.integers(1, 9, rng.integers(1, 4)).tolist()},
        {"text": "text"},
        {"text": "chat"},
        {"codes": "codes", "offset": 2000, "drop_repeats": [None, "frame", "first_code"][rng.integers(3)]},
        {"codes": "codes", "offset": 2000, "first_codebooks": 3, "pattern": ["flat", "interleaved"][rng.integers(2)]},
        {"codes": "codes", "pattern": "delayed", "delays": delays, "before": -1, "after": -2, "end": -3, "token": 11},
        {"codes": "codes", "pattern": "parallel", "token": 12},
    ]
    return parts[rng.integers(len(parts))] | {"loss": bool(rng.integers(2))}


def nested_part(rng, depth=2, choices=True):
    kind = rng.integers(5) if depth else 0
    if kind == 1:
        two = [nested_part(rng, depth - 1, choices) for _ in range(2)]
        strict = {"strict": True, "before_rest": [simple_part(rng)]} if rng.integers(2) else {}
        return {"interleave": two, "ratio": rng.integers(1, 6, 2).tolist(), **strict}
    if kind == 2:
        left = {"codes": "half", "pattern": "delayed", "before": -1, "after": -2, "loss": True}
        right = {"codes": "codes", "channel": 1, "pattern": "parallel", "loss": bool(rng.integers(2))}
        return {"stack": [left, {"text": "text", "loss": bool(rng.integers(2))}, right], "aligned": False}
    if kind == 3 and choices:
        return {"choice": [[nested_part(rng, depth - 1, False)], [simple_part(rng), simple_part(rng)]]}
    return simple_part(rng)


def block(part, row):
    """The codes, and where they are labels, at each position of a part in the code channels."""
    frames = row[part["codes"]][:, 2 * part.get("channel", 0) :].tolist()
    width = len(frames[0])
    delays = part.get("delays", range(width)) if part["pattern"] == "delayed" else [0] * width
    frames += [[part["end"]] * width] if "end" in part else []
    for position in range(len(frames) + max(delays)):
        inside = [0 <= position - delay < len(frames) for delay in delays]
        codes = [frames[position - d][k] if inside[k] else -1 if position < d else -2 for k, d in enumerate(delays)]
        yield codes, [code if own and part["loss"] else -100 for code, own in zip(codes, inside, strict=True)]


def tokens_of(part, row):
    """Negative where a chat has no loss."""
    if "codes" not in part:
        return part["tokens"] if "tokens" in part else row[part["text"]].tolist()
    codes = row["codes"][:, : part.get("first_codebooks")]
    if compared := {"frame": 4, "first_code": 1}.get(part.get("drop_repeats")):
        codes = codes[np.append(True, (codes[1:, :compared] != codes[:-1, :compared]).any(axis=1))]
    tokens = codes + 2000 + SIZE * np.arange(codes.shape[1])
    return (tokens.T if part.get("pattern") == "flat" else tokens).ravel().tolist()


def interleaved(part, first, between, second):
    (ones, others), rounds = part["ratio"], []
    in_rounds = not part.get("strict") or len(second) / len(first) > others / ones + 1e-9
    while in_rounds and len(first) >= ones and second:
        rounds, first, second = rounds + first[:ones] + second[:others], first[ones:], second[others:]
    return rounds + first + between + second


def chained(parts, row):
    """Each list of positions that these parts can give."""
    for lists in itertools.product(*(possible(part, row) for part in parts)):
        yield list(itertools.chain(*lists))


def possible(part, row):
    if "choice" in part:
        return [each for option in part["choice"] for each in chained(option, row)]
    if "interleave" in part:
        first, second = (possible(each, row) for each in part["interleave"])
        between = chained(part.get("before_rest", []), row)
        return [interleaved(part, *lists) for lists in itertools.product(first, between, second)]
    if "stack" in part:
        left, text, right = part["stack"]
        positions = []
        for one, word, other in itertools.zip_longest(block(left, row), possible(text, row)[0], block(right, row)):
            one, other = (each or (NO_CODES[:2], NO_LABELS[:2]) for each in (one, other))
            token, label = (word.token, word.token_label) if word else (PAD, -100)
            positions.append(Position(token, one[0] + other[0], label, one[1] + other[1]))
        return [positions]
    if part.get("pattern") in ("parallel", "delayed"):
        label = part["token"] if part["loss"] else -100
        return [[Position(part["token"], codes, label, labels) for codes, labels in block(part, row)]]
    return [
        [
            Position(max(token, ~token), NO_CODES, token if part["loss"] and token >= 0 else -100, NO_LABELS)
            for token in tokens_of(part, row)
        ]
    ]


def as_arrays(positions, shifted, packed):
    inputs = [[each.token, *each.codes] for each in positions]
    labels = [[each.token_label, *each.code_labels] for each in positions]
    if shifted:
        return inputs[:-1], labels[1:]
    return inputs, [[-100] * 5, *labels[1:]] if packed else labels


@pytest.mark.parametrize("seed", range(60))
def test_nested_parts_equal_the_model_in_batches_and_one_at_a_time(data, seed):
    (path, rows), rng = data, np.random.default_rng(seed)
    shifted, mode = bool(seed % 2), ["pack", "pad", "bucket"][seed % 3]
    before, after = nested_part(rng), nested_part(rng)
    turn = [nested_part(rng, choices=False), {"codes": "codes", "pattern": "parallel", "token": 12, "loss": True}]
    layout = {
        "parts": [before, {"repeat": turn}, after],
        "arrays": {"x": "tokens+codes", "y": "token_labels+code_labels"},
        "labels": "shifted" if shifted else "unshifted",
        "pad": PAD,
        "audio_pad": BLANK,
    }
    run = pipeline(path, layout=layout, mode=mode, length=2000, context={"by": "group", "turns": 2})
    source, transform, ids = jaxdata.open(path), ApplyLayout(layout, jaxdata.open(path)), list(rows)

    def expected(id, packed):
        earlier = ids[max(ids.index(id) - 2, ids.index(id) // 4 * 4) : ids.index(id)]
        context = [
            each._replace(token_label=-100, code_labels=NO_LABELS)
            for other in earlier
            for each in next(chained(turn, rows[other]))
        ]
        options = itertools.product(possible(before, rows[id]), chained([*turn, after], rows[id]))
        return earlier, [as_arrays(first + context + rest, shifted, packed) for first, rest in options]

    for segment, found in unpack(run):
        earlier, options = expected(segment.id, mode == "pack")
        assert (found["x"].tolist(), found["y"].tolist()) in options
        assert found["positions"].tolist() == list(range(segment.positions))
        alone = transform(source.by_id(segment.id) | {"context": [source.by_id(id) for id in earlier]})
        assert (alone["x"].tolist(), alone["y"].tolist()) in expected(segment.id, False)[1]


def test_choices_follow_their_weights_the_epoch_and_nothing_else(data):
    one = {"choice": [[{"tokens": [1]}], [{"tokens": [2, 2]}], [{"tokens": [3]}]], "weights": [1, 3, 0]}
    other = {"choice": [[{"tokens": [4]}], [{"tokens": [5]}]]}
    run = pipeline(data[0], layout={"parts": [other, one, {"text": "text"}]}, rows=64, length=512, epochs=200)
    batch = run.batch_at(0)
    assert_same(joined([next(iter(run.host_batches(host, 2))) for host in range(2)]), batch)
    firsts, seconds = (batch["input_ids"][(batch["positions"] == at) & (batch["segment_ids"] > 0)] for at in (0, 1))
    shares = {
        pair: count / len(firsts) for pair, count in collections.Counter(zip(firsts, seconds, strict=True)).items()
    }
    assert shares == pytest.approx({(4, 1): 0.125, (4, 2): 0.375, (5, 1): 0.125, (5, 2): 0.375}, abs=0.04)


def test_a_layout_may_read_more_than_64_fields(tmp_path):
    fields = {f"f{number}": {"kind": "tokens", "optional": True} for number in range(70)}
    path = write(tmp_path, [{"id": "x"} | {f"f{number}": [number] for number in range(0, 70, 3)}], fields)
    parts = [part for name in fields for part in ({"tokens": 99, "when": name}, {"text": name})]
    ((_, found),) = unpack(pipeline(path, layout={"parts": parts}))
    assert found["input_ids"].tolist() == [token for number in range(0, 70, 3) for token in (99, number)]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"repeat": [{"repeat": [{"text": "text"}]}]}, "cannot hold a `repeat`"),
        ({"choice": [[{"repeat": [{"text": "text"}]}]]}, "`choice` cannot hold a `repeat`"),
        ({"choice": [[{"text": "text"}]], "weights": [1, 1]}, "expected 1 `weights`"),
        ({"stack": [{"text": "text"}, {"codes": "codes", "offset": 2000}]}, "2 of its parts write tokens"),
        ({"interleave": [{"text": "text"}] * 2, "ratio": [1, 1], "round_label": 3}, "needs `strict"),
        ({"words": "text", "pad": 0}, "goes into a `stack`"),
        ({"repeat": [{"text": "text", "los": True}]}, "(?s)Did you mean 'loss'(?!.*at least)"),
    ],
)
def test_parts_that_cannot_nest_are_refused(data, part, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(data[0], layout={"parts": [part]})
