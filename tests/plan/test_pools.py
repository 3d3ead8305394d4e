"""Sources of many pools give what a source of one pool gives, in another order, and open only what they use."""

import collections
import itertools
import sys
import threading

import numpy as np
import pytest

import jaxdata
from jaxdata.plan import pages, planner
from jaxdata.plan.choices.pieces import recut
from jaxdata.plan.eligibility import Eligibility
from jaxdata.plan.examples import BareExamples
from jaxdata.plan.lineage import same_records
from jaxdata.plan.mixture import for_each
from jaxdata.store.io.transfers import stop_reading
from jaxdata.store.reading.snapshot import Snapshot
from tests.fixtures import SPEECH, clips, derive, write
from tests.runs import all_segments, assert_same, pipeline, state_at

TEXT = {"text": {"kind": "tokens"}}
TURNS = {"parts": [{"repeat": [{"tokens": [0]}, {"text": "text"}]}]}
SPOKEN = SPEECH | {"call": {"kind": "string"}, "turn": {"kind": "number"}}


@pytest.fixture(autouse=True)
def tiny_pages(monkeypatch):
    monkeypatch.setenv("JAXDATA_PAGE_SIZE", "16")


@pytest.fixture
def large(monkeypatch):
    """Lets a source of a few hundred examples count as too large to look at whole."""
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxdata.plan") and hasattr(module, "SMALL_SOURCE"):
            monkeypatch.setattr(module, "SMALL_SOURCE", 128)
        if name.startswith("jaxdata.plan") and hasattr(module, "PAGE"):
            monkeypatch.setattr(module, "PAGE", 16)


def documents(count, prefix="", seed=0):
    """No token occurs twice."""
    edges = np.cumsum([1, *np.random.default_rng(seed).integers(2, 40, count)]) + 10**5 * seed
    return [{"id": f"{prefix}{i}", "text": np.arange(edges[i], edges[i + 1])} for i in range(count)]


def spoken(count, scattered):
    """Calls of five turns, each of which is a group."""
    rows = [row | {"group": f"g{i // 5}", "call": f"c{i // 5}", "turn": i % 5} for i, row in enumerate(clips(count))]
    return [rows[at] for at in np.random.default_rng(0).permutation(count)] if scattered else rows


@pytest.mark.parametrize("shuffle", [{}, {"block": 4}, {"order": "stored"}])
@pytest.mark.parametrize("mode", ["pack", "bucket", "stream"])
@pytest.mark.parametrize("weights", [(None, None), (3, 1)])
def test_every_token_comes_once_per_epoch_and_any_step_resumes(tmp_path, mode, shuffle, weights):
    sets = [documents(400, "a"), documents(90, "b", 1)]
    for row in sets[0][100:220]:
        row["split"] = "val"
    sources = [{"path": write(tmp_path / str(n), sets[n], TEXT), "weight": weights[n]} for n in (0, 1)]
    config = {"layout": "text", "mode": mode, "length": 16, "rows": 32, "epochs": 2, "too_long": "split"}
    config |= {"shuffle": shuffle | {"pool": 50}, "filter": {"text": {"min": 5}}}
    run = pipeline(*sources, **config)
    batches = list(run.host_batches())
    found = [batch["targets"][batch["targets"] != -100] for batch in batches]
    if mode == "stream":
        found += [batch["inputs"][batch["segment_ids"][:, 0] > 0, 0] for batch in batches]
    texts = [row["text"] for rows in sets for row in rows if "split" not in row and len(row["text"]) >= 5]
    expected = np.concatenate([text[mode != "stream" :] for text in texts])
    assert np.sort(np.concatenate(found)).tolist() == np.repeat(expected, 2).tolist()
    step = len(batches) * 2 // 3
    assert_same(next(iter(pipeline(*sources, **config).resume(state_at(run, step)).host_batches())), batches[step])


def test_a_source_that_fits_one_pool_has_the_order_of_a_full_shuffle(tmp_path):
    path = write(tmp_path, documents(300), TEXT)
    default, fitting, pooled = (
        all_segments(pipeline(path, layout="text", shuffle=shuffle)) for shuffle in (True, {"pool": 300}, {"pool": 299})
    )
    assert default == fitting != pooled


def test_each_pool_has_its_share_of_every_domain_and_other_pages_in_each_epoch():
    dealt = [pages.deal(6400, 100, np.uint64(5), epoch) for epoch in (0, 1)]
    domains = np.searchsorted([3200, 5120, 6080], np.arange(6400), side="right")
    for pool in range(100):
        assert np.abs(np.bincount(domains[dealt[0] == pool], minlength=4) - [32, 19.2, 9.6, 3.2]).max() < 2
    assert (dealt[0] == dealt[1]).mean() < 0.03


@pytest.mark.parametrize("pool", [None, 40])
@pytest.mark.parametrize("epochs", [0.5, 2.25])
@pytest.mark.parametrize("weight", [None, 1])
def test_a_fraction_of_an_epoch_is_the_beginning_of_that_epoch(tmp_path, pool, epochs, weight):
    source = {"path": write(tmp_path, documents(200), TEXT), "weight": weight}
    run = pipeline(source, layout="text", mode="pad", rows=8, shuffle={"pool": pool}, epochs=epochs)
    seen = [(each.epoch, each.id) for each in all_segments(run)]
    per_epoch = collections.Counter(epoch for epoch, _ in set(seen))
    assert len(seen) == 200 * epochs and list(per_epoch.values()).count(200) == int(epochs)


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("reference", ["same_group", {"same": "call"}])
@pytest.mark.parametrize("block", [None, 4])
def test_references_are_found_across_pages(tmp_path, scattered, reference, block):
    rows = {row["id"]: row for row in spoken(300, scattered)}
    path = write(tmp_path, list(rows.values()), SPOKEN)
    run = pipeline(path, reference=reference, filter={"turn": [0, 4]}, shuffle={"pool": 30, "block": block})
    pairs = [(rows[each.id], rows[each.reference]) for each in all_segments(run)]
    assert len(pairs) == 120
    assert all(own["call"] == other["call"] and own["turn"] + other["turn"] == 4 for own, other in pairs)


def test_the_search_for_a_reference_is_bounded_and_says_so(tmp_path, large, caplog):
    rows = [row | {"group": f"g{i % 600}"} for i, row in enumerate(clips(1200))]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(1200)]
    run = pipeline(write(tmp_path, rows), reference="same_group", shuffle={"pool": 64})
    groups, found = {row["id"]: row["group"] for row in rows}, all_segments(run)
    assert all(groups[each.reference] == groups[each.id] for each in found if each.reference)
    assert 0 < run.shares(run.num_steps)[0].without_reference == sum(each.reference is None for each in found) < 1200
    assert "sorted by speaker" in caplog.text


def test_a_named_reference_is_found_near_or_far_in_a_large_source(tmp_path, large):
    rows = [row | {"ref": f"clip-{(i + (1, 200)[i % 2]) % 400}"} for i, row in enumerate(clips(400))]
    path = write(tmp_path, rows, SPEECH | {"ref": {"kind": "string"}})
    found = all_segments(pipeline(path, reference={"field": "ref"}, shuffle={"pool": 50}))
    assert {each.id: each.reference for each in found} == {row["id"]: row["ref"] for row in rows}


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("by", ["group", "call"])
@pytest.mark.parametrize(("windows", "subset"), [(False, None), (False, 0.5), (True, None)])
def test_conversations_are_the_same_in_any_pools(tmp_path, scattered, by, windows, subset):
    path = write(tmp_path, spoken(200, scattered), SPOKEN)
    config = {"layout": TURNS, "length": 16, "context": {"by": by, "order": "turn", "windows": windows}}
    config |= {"subset": subset, "filter": {"text": {"min": 2}}}
    whole, pooled = (
        sorted((each.id, each.context) for each in all_segments(pipeline(path, shuffle={"pool": pool}, **config)))
        for pool in (None, 30)
    )
    assert whole == pooled and any(context for _, context in whole)


@pytest.mark.parametrize("by", ["group", "call"])
def test_reading_a_whole_field_for_the_conversations_is_logged(tmp_path, large, caplog, by):
    path = write(tmp_path, spoken(200, False), SPOKEN)
    pipeline(path, layout=TURNS, context=by, shuffle={"pool": 30}).explain(0)
    assert ("reads all of the field 'call'" in caplog.text) == (by == "call")


def test_a_start_and_a_resume_open_only_a_few_pools(tmp_path, monkeypatch, large):
    path, opened = write(tmp_path, documents(4000), TEXT, per_part=4000), []
    examine = Eligibility.examine
    monkeypatch.setattr(Eligibility, "examine", lambda self, *args: opened.extend(args[0]) or examine(self, *args))
    monkeypatch.setattr("jaxdata.plan.order.LARGE_POOL", 1)
    monkeypatch.setattr("jaxdata.plan.order._SAMPLE", 64)
    config = {"layout": "text", "mode": "pad", "rows": 50, "shuffle": {"pool": 200}, "filter": {"text": {"min": 3}}}
    pipeline(path, **config).batch_at(0)
    assert len(set(opened)) <= 200
    state = state_at(pipeline(path, **config), 70)
    opened.clear()
    config = pipeline(path, **config).config.model_dump(exclude_unset=True, by_alias=True)
    next(iter(jaxdata.Pipeline.from_config(config, state=state).host_batches(threads=0)))
    assert len(set(opened)) <= 600


@pytest.mark.parametrize("subset", [30, 300, 0.25])
def test_a_subset_of_a_large_source_is_the_same_in_each_epoch(tmp_path, large, subset):
    rows = documents(1000)
    run = pipeline(
        write(tmp_path, rows, TEXT),
        layout="text",
        subset=subset,
        epochs=2,
        shuffle={"pool": 100},
        filter={"text": {"min": 10}},
    )
    counts = collections.Counter(each.id for each in all_segments(run))
    passing = {row["id"] for row in rows if len(row["text"]) >= 10}
    assert set(counts.values()) == {2} and counts.keys() <= passing
    assert len(counts) == (subset if subset > 1 else pytest.approx(len(passing) * subset, rel=0.2))
    assert sum(run.left_out[0].values()) == 1000 - len(counts)


def test_the_manifest_refuses_a_document_that_is_too_long_for_a_very_large_source(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.plan.eligibility._MOST_SUMMARIZED", 100)
    path = write(tmp_path, [*documents(500), {"id": "long", "text": np.ones(99)}], TEXT)
    with pytest.raises(jaxdata.ConfigError, match="too long: it takes 98 positions"):
        pipeline(path, layout="text", length=64, shuffle={"pool": 20, "order": "stored"})


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"codes": np.ones((999, 8))}, "too long"), ({"codes": np.ones((0, 8))}, "empty"), ({"text": None}, "null")],
)
def test_the_summaries_find_a_fault_before_its_pool_is_opened(tmp_path, fault, message):
    rows, fields = clips(300), SPEECH | {"text": {"kind": "tokens", "optional": True}}
    rows[-1] |= fault
    path = write(tmp_path, rows, fields)
    config = {"layout": {"parts": [{"codes": "codes", "offset": 1000}, {"text": "text"}]}, "length": 512}
    config["shuffle"] = {"pool": 20, "order": "stored"}
    with pytest.raises(jaxdata.ConfigError, match=f"'clip-299'.*{message}"):
        pipeline(path, **config)
    assert pipeline(path, filter={"id": {"not": "clip-299"}}, **config).batch_at(0)["segment_ids"].any()


def test_a_filter_that_leaves_most_pools_empty_or_all_of_them(tmp_path):
    path, config = write(tmp_path, documents(300), TEXT), {"layout": "text", "shuffle": {"pool": 10}, "epochs": 3}
    run = pipeline(path, filter={"id": ["7", "250"]}, **config)
    assert sorted(each.id for each in all_segments(run)) == ["250"] * 3 + ["7"] * 3
    with pytest.raises(jaxdata.ConfigError, match="None of the 300 examples"):
        pipeline(path, filter={"text": {"min": 99}}, **config | {"epochs": None}).batch_at(0)


def test_small_sources_of_a_large_mixture_get_small_pools(tmp_path):
    sources = [{"path": "data", "weight": weight} for weight in (199, *[1] * 199)]
    config = planner.PipelineConfig(sources=sources, layout="text", batch={"rows": 1, "length": 8})
    assert [pages.default_pooling(config, number).examples for number in (0, 1)] == [1 << 21, 1 << 16]


def test_records_of_a_large_dataset_are_matched_with_those_of_a_derived_one(tmp_path, large):
    rows = clips(600)
    left = [row for i, row in enumerate(rows) if i % 7 and not 100 <= i < 170]
    old = Snapshot(write(tmp_path / "old", rows))
    new = Snapshot(derive(tmp_path / "old", tmp_path / "new", left))
    for here, there in [(old, new), (new, old)]:
        records = np.random.default_rng(0).permutation(here.record_count)
        assert (same_records(records, here, there) == there.find(here.id_hashes(records))).all()


@pytest.mark.parametrize("size", [None, 3, 20])
def test_pieces_that_are_cut_anew_hold_the_same_positions(size):
    rng = np.random.default_rng(0)
    records, starts = np.divmod(rng.permutation(200)[:140], 10)
    new, parents = recut(BareExamples(records, starts * 5, starts * 5 + 5), size)

    def positions(bare):
        return sorted((r, at) for r, start, end in zip(*bare[:3], strict=True) for at in range(start, end))

    assert positions(new) == positions(BareExamples(records, starts * 5, starts * 5 + 5))
    assert (records[parents] == new.record).all() and (new.end - new.start).max() == (
        size or (new.end - new.start).max()
    )
    ends = {(record, end) for record, start, end in zip(*new[:3], strict=True) if end - start != size}
    assert not ends & set(zip(new.record, new.start, strict=True))


def test_planning_ahead_gives_the_same_steps_and_leaves_no_thread(tmp_path, monkeypatch):
    run = pipeline(write(tmp_path, documents(3000), TEXT), layout="text", mode="pad", rows=32, shuffle={"pool": 500})
    plan = run.run.planner
    expected = [step.after for step in plan.steps(plan.first)]
    monkeypatch.setattr(planner, "_LARGE_WINDOW", 1)
    steps = plan.steps(plan.first)
    assert [step.after for step in itertools.islice(steps, 80)] == expected[:80]
    assert any(thread.name.startswith("jaxdata-plan") for thread in threading.enumerate())
    steps.close()
    assert not any(thread.name.startswith("jaxdata-plan") for thread in threading.enumerate())


def test_a_fault_in_one_source_ends_the_waits_of_the_others():
    waiting = threading.Event()

    def open_source(number):
        if number == 0:
            waiting.wait()
            raise KeyboardInterrupt
        waiting.set()
        stop_reading.get().wait()

    with pytest.raises(KeyboardInterrupt):
        for_each(open_source, range(9))
    assert not any(thread.name.startswith("jaxdata-plan") for thread in threading.enumerate())
