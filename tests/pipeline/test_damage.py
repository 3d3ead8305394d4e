"""A damaged record fails its own step and names its example, or becomes padding and leaves all else as it was."""

import numpy as np
import pytest

import jaxdata
from jaxdata.conventions import HuggingFacePadded
from tests.fixtures import SPEECH, clips, write

FIELDS = SPEECH | {"score": {"kind": "number"}}
ROWS = [
    row | {"text": np.arange(8) + 10 * n + 1000, "score": n + 1} for n, row in enumerate(clips(120, frames=(4, 20)))
]
VICTIMS = {ROWS[n]["id"]: ROWS[n] for n in (50, 51, 90)}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A sound dataset, and a copy with a flipped bit in the text of each victim."""
    sound, damaged = tmp_path_factory.mktemp("sound"), tmp_path_factory.mktemp("damaged")
    write(sound, ROWS, FIELDS)
    write(damaged, ROWS, FIELDS)
    for row in VICTIMS.values():
        stored = row["text"].astype(jaxdata.open(sound).fields["text"].dtype).tobytes()
        [file] = [each for each in damaged.rglob("*.array_record") if stored in each.read_bytes()]
        file.write_bytes(file.read_bytes().replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))
    return str(sound), str(damaged)


def run(path, transform=None, **keys):
    config = {"sources": [path], "layout": {"name": "higgs_v3", "values": "score"}, "batch": {"rows": 2, "length": 128}}
    return jaxdata.Pipeline.from_config(config | keys, transform=transform)


def is_hit(segment):
    return bool(VICTIMS.keys() & {segment.id, segment.reference, *segment.context})


@pytest.mark.parametrize("shuffle", [False, True, {"block": 16}])
def test_by_default_it_fails_at_its_own_step_and_is_named(paths, shuffle):
    pipeline = run(paths[1], shuffle=shuffle)
    step, victim = next(
        (step, each.id) for step in range(99) for row in pipeline.segments(step) for each in row if is_hit(each)
    )
    iterator = iter(pipeline.host_batches())
    for attempt in (lambda: list(iterator), lambda: list(iterator), lambda: pipeline.batch_at(step)):
        with pytest.raises(jaxdata.DataError, match=f"Example '{victim}' .* its record is damaged.*damaged: {{skip"):
            attempt()
        assert iterator.step == step


@pytest.mark.parametrize(
    "keys",
    [
        {"shuffle": {"block": 16}, "random_key": True},
        {"reference": "same_group", "source_ids": True},
        {"layout": "csm", "context": {"by": "group", "turns": 2}},
        {"batch": {"mode": "pad", "rows": 4, "length": 128}},
        {"layout": "parler"},
        {"transform": lambda example, rng: example | {"text": rng.permutation(example["text"])}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_skipped_example_is_padding_and_all_else_stays(paths, keys, caplog):
    sound, skipping = run(paths[0], **keys), run(paths[1], damaged={"skip": 100}, **keys)
    description, [blank], hit = sound.description, sound.blank_batches(), set()
    iterator = iter(skipping.host_batches())
    for step, (batch, expected) in enumerate(zip(iterator, sound.host_batches(), strict=True)):
        for row, segments in enumerate(sound.segments(step)):
            for number, segment in ((n, each) for n, each in enumerate(segments) if is_hit(each)):
                hit.add(segment.id)
                own = {name: array[row] == number + 1 for name, array in expected.items() if "segment_ids" in name}
                for name, array in description.arrays.items():
                    where = own[f"{array.side}_segment_ids".lstrip("_")]
                    if array.kind == "value":
                        where = number if description.packed else ...
                    expected[name][row, where] = blank[name][row, where]
        np.testing.assert_equal(batch, expected)
    assert hit >= VICTIMS.keys() and iterator.stats().damaged_examples == len(hit)
    assert sorted(id for id in hit for line in caplog.messages if f"Example {id!r}" in line) == sorted(hit)


def test_in_a_stream_no_label_comes_from_a_skipped_example(paths):
    keys = {"layout": {"name": "text", "eos": 1}, "batch": {"mode": "stream", "rows": 2, "length": 6}}
    sound, skipping = run(paths[0], **keys), run(paths[1], damaged={"skip": 3}, **keys)
    lost = np.concatenate([row["text"] for row in VICTIMS.values()])
    for batch, expected in zip(skipping.host_batches(), sound.host_batches(), strict=True):
        kept = batch["targets"] != -100
        assert (batch["targets"] == expected["targets"])[kept].all() and not np.isin(batch["targets"], lost).any()
        assert np.isin(batch["inputs"][batch["inputs"] != expected["inputs"]], [0, 1]).all()
        assert kept[~np.isin(expected["targets"], [*lost, 1, -100]) & (expected["inputs"] > 1)].all()


def test_the_documents_after_a_skipped_one_reach_a_convention(paths):
    pipeline = run(paths[1], layout={"name": "text", "eos": 1, "values": "score"}, shuffle=False, damaged={"skip": 3})
    found = [
        (int(ids[0]), int(score))
        for batch in pipeline.host_batches().map(HuggingFacePadded(pipeline))
        for ids, score in zip(batch["input_ids"], batch["score"], strict=True)
    ]
    assert sorted(found) == [(row["text"][0], row["score"]) for row in ROWS if row["id"] not in VICTIMS]


def test_one_more_than_the_limit_is_an_error_and_an_example_counts_once(paths):
    assert list(run(paths[1], damaged={"skip": 3}, epochs=2).host_batches())
    with pytest.raises(jaxdata.DataError, match=r"more damaged examples than the 2 that `damaged\.skip` allows"):
        list(run(paths[1], damaged={"skip": 2}).host_batches())
