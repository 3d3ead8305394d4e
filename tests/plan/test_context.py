"""Earlier turns, windows of conversations, and pieces of long documents, read back from the batch arrays."""

import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata
from jaxdata.pipeline.preview import sightings
from tests.fixtures import derive, write
from tests.runs import assert_same, joined, pipeline, state_at, unpack

FIELDS = {
    "text": {"kind": "tokens"},
    "call": {"kind": "string", "optional": True},
    "start": {"kind": "number", "optional": True},
    "role": {"kind": "category"},
}
LAYOUT = {"parts": [{"repeat": [{"tokens": [0]}, {"text": "text"}]}]}
CONTEXT = {"by": "call", "order": "start"}
LENGTH = 24


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """Turn n is the token n, repeated. Turns are stored in random order, and a few have no call, no time, or a tie."""
    rng = np.random.default_rng(0)
    rows = [
        {"id": str(n), "text": [n] * int(rng.integers(1, 9)), "call": f"call {n // 25}", "start": n % 25 / 2}
        | {"role": ["agent", "user"][n % 2], "group": f"speaker {n % 5}"}
        for n in range(1, 200)
    ]
    rows[5]["call"], rows[30]["start"], rows[60]["start"] = None, None, rows[59]["start"]
    rows = [rows[at] for at in rng.permutation(len(rows))]
    return write(tmp_path_factory.mktemp("calls"), rows, FIELDS, per_part=50), {int(row["id"]): row for row in rows}


def turns_in(arrays):
    """The turns of a segment, and those of them that have a loss."""
    return [[n for n, _ in itertools.groupby(arrays[name].tolist()) if n > 0] for name in ("input_ids", "labels")]


def positions(rows, turns):
    return sum(1 + len(rows[n]["text"]) for n in turns)


def expected_context(rows, own, most):
    row = rows[own]
    if row["call"] is None or row["start"] is None:
        return []
    peers = [n for n in rows if rows[n]["call"] == row["call"] and rows[n]["start"] is not None]
    earlier = sorted((n for n in peers if rows[n]["start"] < row["start"]), key=lambda n: rows[n]["start"])
    while len(earlier) > most or positions(rows, [*earlier, own]) > LENGTH:
        del earlier[0]
    return earlier


@pytest.mark.parametrize("mode", ["pack", "pad", "bucket"])
@pytest.mark.parametrize("most", [2, None])
def test_an_example_sees_the_latest_earlier_turns_that_fit_and_has_the_only_loss(calls, mode, most):
    path, rows = calls
    run, seen = pipeline(path, layout=LAYOUT, context=CONTEXT | {"turns": most}, mode=mode, length=LENGTH), []
    for segment, arrays in unpack(run):
        (*context, own), with_loss = turns_in(arrays)
        assert context == expected_context(rows, own, most or 99) and with_loss == [own]
        assert (segment.context, segment.positions) == (tuple(map(str, context)), positions(rows, [*context, own]))
        seen.append(own)
    assert sorted(seen) == sorted(rows)


def test_windows_hold_each_turn_once_in_order_with_loss_on_the_chosen(calls):
    path, rows = calls
    context = CONTEXT | {"windows": True, "loss": {"role": "agent"}}
    windows = []
    for _, arrays in unpack(pipeline(path, layout=LAYOUT, context=context, length=LENGTH)):
        turns, with_loss = turns_in(arrays)
        assert with_loss == [n for n in turns if rows[n]["role"] == "agent"]
        windows.append(turns)
    assert sorted(n for turns in windows for n in turns) == sorted(rows)
    in_call = sorted((turns for turns in windows if rows[turns[0]]["call"] == "call 4"), key=min)
    assert [n for turns in in_call for n in turns] == list(range(100, 125))
    assert all(positions(rows, [*one, other[0]]) > LENGTH for one, other in itertools.pairwise(in_call))


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("step", [0, 3])
def test_a_removed_speaker_is_no_context_and_every_other_turn_comes_once(calls, tmp_path, windows, moves, step):
    path, rows = calls
    config = {"layout": LAYOUT, "context": CONTEXT | {"windows": windows}, "length": LENGTH, "epochs": 2}
    before = pipeline(path, **config)
    staying = {n: row for n, row in rows.items() if row["group"] != "speaker 0"}
    if moves:
        after = pipeline(derive(path, tmp_path, list(staying.values()), FIELDS), **config)
    else:
        after = pipeline(path, filter={"group": {"not": "speaker 0"}}, **config)
    early = sum(len(row) for each in range(step) for row in before.explain(each))
    targets = [n for _, arrays in itertools.islice(unpack(before), early) for n in turns_in(arrays)[1] if n in staying]
    for _, arrays in unpack(after.change(state_at(before, step))):
        turns, with_loss = turns_in(arrays)
        assert set(turns) <= staying.keys()
        assert windows or turns[:-1] == expected_context(staying, turns[-1], 99)
        targets += with_loss
    assert collections.Counter(targets) == dict.fromkeys(staying, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"layout": "text", "context": "call"}, "`repeat` part"),
        ({"context": {"by": "cal"}}, "Did you mean 'call'"),
        ({"context": {"by": "text"}}, "context.by"),
        ({"context": {"by": "call", "order": "role"}}, "context.order"),
        ({"context": {"by": "call", "loss": {"role": "user"}}}, "windows: true"),
        ({"context": {"by": "call", "windows": True, "loss": {"group": "speeker 1"}}}, "context.loss: .*'speeker 1'"),
    ],
)
def test_a_wrong_context_is_refused(calls, config, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(calls[0], **{"layout": LAYOUT} | config)


def test_a_name_in_the_loss_is_compared_as_it_was_typed(tmp_path):
    rows = [{"id": str(n), "text": [n], "call": "c", "role": role} for n, role in enumerate(["8", "010", "no"], 1)]
    config = {"sources": [write(tmp_path, rows, FIELDS)], "layout": LAYOUT, "batch": {"rows": 1, "length": 8}}
    run = jaxdata.Pipeline.from_config(config, ["context={by: call, windows: true, loss: {role: [010, no]}}"])
    assert turns_in(next(unpack(run))[1]) == [[1, 2, 3], [2, 3]]


@pytest.mark.parametrize("pool", [None, 40])
def test_every_turn_of_an_excerpt_is_found_without_a_replay(calls, pool):
    config = {"layout": LAYOUT, "length": LENGTH, "mode": "pad", "rows": 32, "shuffle": {"pool": pool}, "epochs": None}
    run = pipeline(calls[0], context=CONTEXT | {"windows": True}, **config)
    run = run.resume(state_at(run, 20))
    for id in ("50", "51", "52"):
        exact, quick = (sightings(run, id, seconds)["sightings"] for seconds in (math.inf, 0))
        assert {each["epoch"] for each in quick} == {each["epoch"] for each in exact}
        assert not all(each["exact"] for each in quick)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """No token occurs twice."""
    edges = np.cumsum([1, 2, 8, 9, 10, 16, 17, 18, 100, 333, *range(2, 60)])
    rows = [{"id": str(i), "text": np.arange(*ends)} for i, ends in enumerate(itertools.pairwise(edges))]
    return write(tmp_path_factory.mktemp("documents"), rows, {"text": {"kind": "tokens"}}), rows


@settings(max_examples=20)
@given(
    mode=st.sampled_from(["pack", "pad", "bucket"]),
    length=st.sampled_from([8, 9, 50]),
    shuffle=st.sampled_from([True, False, "id_hash", {"block": 4}]),
    step=st.integers(0, 6),
)
def test_split_documents_have_every_token_as_a_target_once_also_across_a_removal(
    documents, mode, length, shuffle, step
):
    path, rows = documents
    config = {"layout": "text", "too_long": "split", "mode": mode, "length": length, "shuffle": shuffle}
    before = pipeline(path, **config)
    after = pipeline(path, filter={"id": {"not": "8"}}, **config).change(state_at(before, step))
    late = [joined(shares) for shares in zip(after.host_batches(0, 2), after.host_batches(1, 2), strict=True)]
    assert_same(late[0], after.batch_at(step))
    removed = set(rows[8]["text"].tolist())
    assert not removed & {token for batch in late for token in batch["inputs"].ravel().tolist()}
    targets = []
    for batch in [*itertools.islice(before.host_batches(), step), *late]:
        has_loss = batch["targets"] >= 0
        assert (batch["targets"][has_loss] == batch["inputs"][has_loss] + 1).all()
        targets += batch["targets"][has_loss].tolist()
    expected = [token for row in rows for token in row["text"][1:].tolist()]
    assert sorted(set(targets) - removed) == sorted(set(expected) - removed) and len(targets) == len(set(targets))
    pieces = collections.Counter(id for each in range(before.num_steps) for row in before.explain(each) for id in row)
    assert pieces == {row["id"]: -(-(len(row["text"]) - 1) // length) for row in rows}
