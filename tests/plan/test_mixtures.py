import collections

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.store.format.tokenizer import load_tokenizer
from tests.fixtures import SPEECH, clips, write
from tests.runs import all_segments, pipeline, unpack


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    fields = SPEECH | {"codes": SPEECH["codes"] | {"frame_rate": 25}}
    sets = [clips(3000, 0, "a", frames=(1, 20)), clips(500, 1, "b", frames=(20, 60)), clips(7, 2, "c")]
    return [write(tmp_path_factory.mktemp("mix"), rows, fields) for rows in sets]


def weighted(paths, weights, **keys):
    return [{"path": path, "weight": weight, **keys} for path, weight in zip(paths, weights, strict=False)]


def shares_of(segments, by="examples"):
    totals = np.bincount(
        [each.source for each in segments], [each.positions if by == "positions" else 1 for each in segments], 3
    )
    return totals / totals.sum()


@pytest.mark.parametrize("by", ["examples", "positions"])
@pytest.mark.parametrize(
    "config",
    [
        {"mode": "pack"},
        {"mode": "pad"},
        {"mode": "bucket", "length": 80},
        {"mode": "stream", "layout": "text", "length": 32},
        {"mode": "pack", "shuffle": {"block": 32}},
        {"mode": "pad", "shuffle": {"block": 32}},
    ],
    ids=str,
)
def test_any_100_steps_are_near_the_weights_on_every_host(paths, config, by):
    weights = [0.5, 0.3, 0.2]
    run = pipeline(*weighted(paths, weights), rows=16, epochs=None, mix={"by": by}, **config)
    steps = [run.segments(step) for step in range(170)]
    for first in (0, 33, 70):
        stretch = steps[first : first + 100]
        np.testing.assert_allclose(
            shares_of([each for rows in stretch for row in rows for each in row], by), weights, atol=0.01
        )
        for host in range(8):
            own = [row for rows in stretch for row in rows[host * len(rows) // 8 : (host + 1) * len(rows) // 8]]
            np.testing.assert_allclose(shares_of([each for row in own for each in row], by), weights, atol=0.05)


def test_each_source_has_its_own_epochs_and_drops_out_when_finished(paths):
    sources = weighted(paths, [1, 1, 1])
    sources[2]["epochs"] = 30
    run = pipeline(*sources, rows=16, epochs=2)
    segments = all_segments(run)
    assert set(collections.Counter((each.id, each.epoch) for each in segments).values()) == {1}
    assert collections.Counter(each.source for each in segments) == {0: 6000, 1: 1000, 2: 210}
    assert {each.source for each in segments[-1000:]} == {0}
    assert [share.epochs for share in run.shares(run.num_steps)] == [2, 2, 30]


def test_delivered_shares_can_be_read_at_any_step(paths):
    run = pipeline(*weighted(paths, [2, 1]), rows=16, epochs=None)
    frames = {example["id"]: len(example["codes"]) for path in paths for example in jaxdata.open(path)}
    iterator = iter(run.host_batches(1, 2))
    for step in range(70):
        if step in (0, 1, 32, 69):
            assert iterator.shares() == run.shares(step)
            for source, share in enumerate(run.shares(step)):
                own = [each for each in all_segments(run, range(step)) if each.source == source]
                assert (share.examples, share.positions) == (len(own), sum(each.positions for each in own))
                assert share.hours == pytest.approx(sum(frames[each.id] for each in own) / 25 / 3600)
        next(iterator)


def test_temperature_flattens_sizes_or_weights(paths):
    run = pipeline(*paths, mix={"temperature": 2}, epochs=None, rows=16)
    np.testing.assert_allclose(
        shares_of(all_segments(run, range(100))), np.sqrt([3000, 500, 7]) / np.sqrt([3000, 500, 7]).sum(), atol=0.01
    )
    run = pipeline(*weighted(paths, [9, 1, 0]), mix={"temperature": 2}, epochs=None, rows=16)
    np.testing.assert_allclose(shares_of(all_segments(run, range(100))), [0.75, 0.25, 0], atol=0.01)


@pytest.mark.parametrize("mode", ["pack", "pad"])
def test_a_schedule_turns_at_its_step(paths, mode):
    run = pipeline(
        *weighted(paths, [{0: 1, 50: 0}, {0: 0, 50: 1, 90: 3}, {"0": 0, "90": 1}]), mode=mode, rows=16, epochs=None
    )
    for steps, expected in [(range(49), [1, 0, 0]), (range(52, 89), [0, 1, 0]), (range(92, 200), [0, 0.75, 0.25])]:
        np.testing.assert_allclose(shares_of(all_segments(run, steps)), expected, atol=0.01)


def test_sources_with_different_layouts_share_a_batch_where_arrays_agree(tmp_path):
    rows = clips(30, codebooks=4)
    speech = write(tmp_path / "speech", rows, SPEECH | {"codes": {"kind": "codes", "width": 4, "size": 4032}})
    texts = write(
        tmp_path / "text",
        [{"id": f"t{i}", "text": [i] * 9} for i in range(30)],
        {"text": {"kind": "tokens", "size": 99}},
    )
    own = {"path": texts, "weight": 1, "layout": {"parts": [{"text": "text"}, {"tokens": 2}]}}
    alone = {each.id: arrays["input_ids"].tolist() for each, arrays in unpack(pipeline(speech, layout="kani"))}
    alone |= {f"t{i}": [i] * 9 + [2] for i in range(30)}
    mixed = pipeline({"path": speech, "weight": 1}, own, layout="kani")
    assert {each.id: arrays["input_ids"].tolist() for each, arrays in unpack(mixed)} == alone
    preset = pipeline({"path": speech, "weight": 1}, own | {"layout": {"name": "text", "eos": 2}}, layout="kani")
    assert {each.id: arrays["input_ids"].tolist() for each, arrays in unpack(preset)} == alone
    shifted = own | {"layout": {"name": "text", "labels": "shifted"}}
    with pytest.raises(jaxdata.ConfigError, match="shifted"):
        pipeline({"path": speech, "weight": 1}, shifted, layout="kani")


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({"codec": "mimi"}, {"codec": "snac"}, "codec is mimi in .*one, and snac in .*other"),
        ({}, {"size": 2048}, "codebook size is 1024"),
        ({"frame_rate": 25}, {"frame_rate": 50}, "frame rate is 25"),
    ],
)
def test_other_codecs_are_refused(tmp_path, one, other, message):
    paths = [
        write(tmp_path / name, clips(5, prefix=name), SPEECH | {"codes": SPEECH["codes"] | keys})
        for name, keys in (("one", one), ("other", other))
    ]
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(*paths)


def test_other_latent_dims_are_refused(tmp_path):
    paths = [
        write(
            tmp_path / str(dim),
            [{"id": "x", "latents": np.ones((2, dim))}],
            {"latents": {"kind": "latents", "width": dim}},
        )
        for dim in (2, 3)
    ]
    with pytest.raises(jaxdata.ConfigError, match="latent dim is 2"):
        pipeline(*paths, layout={"name": "latent", "text": None})


def test_a_group_in_train_here_and_in_test_there_is_refused(tmp_path):
    one = write(tmp_path / "one", clips(20))
    other = write(
        tmp_path / "other",
        [row | {"split": "test" if row["group"].endswith("3") else "train"} for row in clips(20, seed=1)],
    )
    with pytest.raises(
        jaxdata.ConfigError, match=r"'clip-speaker-3' is in split 'train' of .*one and in split 'test' of .*other"
    ):
        pipeline(one, other)
    assert len(all_segments(pipeline(one, other, shared_groups=False))) == 37
    with pytest.raises(jaxdata.ConfigError, match="twice per epoch"):
        pipeline(one, one)


def test_a_tokenizer_that_only_adds_tokens_mixes_with_the_one_that_it_extends(tmp_path):
    def dataset(name, added):
        tokenizer = load_tokenizer("bytes")[0]
        tokenizer.add_special_tokens(added)
        tokenizer.save(str(tmp_path / f"{name}.json"))
        text = {"kind": "text", "tokenizer": str(tmp_path / f"{name}.json"), "eos": 0}
        config = {"source": iter([{"text": name}]), "output": str(tmp_path / name), "fields": {"text": text}}
        return str(converters.convert(config).output)

    plain, larger, other = dataset("plain", []), dataset("larger", ["<a>", "<b>"]), dataset("other", ["<b>"])
    run = pipeline(plain, larger, layout="text")
    assert [layout.vocab_size for layout in run.layouts] == [258, 258] and len(all_segments(run)) == 2
    with pytest.raises(jaxdata.ConfigError, match=r"tokenizer is .*larger.*other"):
        pipeline(plain, larger, other, layout="text")


def test_audio_that_is_only_heard_counts_in_the_hours(paths):
    recognition = {"parts": [{"codes": "codes", "offset": 2000, "loss": False}, {"text": "text"}]}
    run = pipeline(paths[2], layout=recognition, length=400)
    frames = sum(len(example["codes"]) for example in jaxdata.open(paths[2]))
    assert run.shares(run.num_steps)[0].hours == pytest.approx(frames / 25 / 3600)
