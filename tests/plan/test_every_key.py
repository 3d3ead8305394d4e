"""Each key of the pipeline config takes effect or is refused: another value never gives the same batches."""

import itertools
import typing

import numpy as np
import pydantic
import pytest

import converters
import jaxdata
from jaxdata.plan.config import PipelineConfig, SharedKeys
from tests.fixtures import SPEECH, clips, write

CHANGE_NOTHING = {
    "sources.name": "It only names the source in states, stages and reports.",
    "damaged.skip": "It acts on damaged records alone.",
    "tokenizer": "It is a check.",
    "shared_groups": "It is a check.",
    "filter.in.count": "A state's note about a list. A config's own is replaced when the file is read.",
    "filter.in.checksum": "The same.",
}
CODES = {"parts": [{"codes": "codes", "pattern": "parallel"}]}
TURNS = {"layout": "csm", "context": {"by": "call"}}
WAVES = {"sources": ["waves"], "layout": "waveform", "batch": {"rows": 4, "length": 2000, "mode": "pad"}}
MIXED = {"sources": [{"path": "a", "name": "a", "weight": 1}, {"path": "b", "weight": 2}], "epochs": None}
BUCKET = {"batch": {"rows": 4, "length": 128, "mode": "bucket"}}
STAGED = MIXED | {"stages": [{"step": 1, "batch": {"rows": 2}}]}
NOISE = {"path": "waves", "field": "audio", "snr": 10}
TWO_WAVES = {"other": "other", "audio": "audio"}

# By key: what the run needs for the key to matter, and the override that gives it another value.
CASES = {
    "split": ({}, "split=val"),
    "layout": ({}, "layout=csm"),
    "subset": ({}, "subset=9"),
    "seed": ({}, "seed=1"),
    "epochs": ({}, "epochs=0.1"),
    "random_key": ({}, "random_key=true"),
    "source_ids": ({}, "source_ids=true"),
    "too_long": ({"layout": CODES, "batch": {"rows": 4, "length": 20}, "too_long": "skip"}, "too_long=truncate"),
    "dropout": ({}, "dropout={text: 0.5}"),
    "crop.frames": ({"layout": CODES}, "crop.frames=5"),
    "crop.seconds": ({"layout": CODES}, "crop.seconds=1"),
    "filter.min": ({}, "filter.turn.min=2"),
    "filter.max": ({}, "filter.turn.max=2"),
    "filter.in.file": ({}, "filter.id.in.file=ids.csv"),
    "filter.in.column": ({"filter": {"id": {"in": {"file": "ids.csv"}}}}, "filter.id.in.column=other"),
    "filter.not": ({}, "filter.turn.not=[2]"),
    "reference.same_group": ({}, "reference.same_group=true"),
    "reference.same": ({"reference": {"same": "call"}}, "reference.same=[turn]"),
    "reference.field": ({}, "reference.field=next"),
    "reference.codes": ({}, "reference.codes=codes"),
    "reference.text": ({"reference": {"codes": "codes"}}, "reference.text=text"),
    "reference.max_frames": ({"reference": {"same_group": True}}, "reference.max_frames=3"),
    "context.by": (TURNS, "context.by=group"),
    "context.order": (TURNS, "context.order=turn"),
    "context.turns": (TURNS, "context.turns=1"),
    "context.windows": (TURNS, "context.windows=true"),
    "context.loss": (TURNS | {"context": {"by": "call", "windows": True}}, "context.loss={turn: [1]}"),
    "augment.speed": (WAVES, "augment.speed=[1.1]"),
    **{
        f"augment.{kind}.{key}": (WAVES | {"augment": {kind: start}}, f"augment.{kind}.{key}={value}")
        for kind, start in [("noise", NOISE), ("reverb", {"path": "waves", "field": "audio"})]
        for key, value in [("path", "rooms"), ("field", "other"), ("split", "val"), ("chance", 0.5), ("snr", 3)]
        if key != "snr" or kind == "noise"
    },
    "sources.path": ({}, "sources.0.path=b"),
    "sources.convert": ({}, "sources.0.convert={source: nowhere}"),
    "sources.weight": (MIXED, "sources.0.weight=9"),
    "sources.epochs": (MIXED, "sources.0.epochs=0.1"),
    "sources.too_long": (
        {"layout": CODES, "batch": {"rows": 4, "length": 20}, "too_long": "skip"},
        "sources.0.too_long=split",
    ),
    "batch.mode": ({}, "batch.mode=pad"),
    "batch.rows": ({}, "batch.rows=2"),
    "batch.length": ({}, "batch.length=200"),
    "batch.max_segments": ({}, "batch.max_segments=2"),
    "batch.side_lengths": ({}, "batch.side_lengths={encoder: 9}"),
    "batch.buckets": (BUCKET, "batch.buckets=1"),
    "batch.positions": (BUCKET, "batch.positions=2000"),
    "batch.balance": ({}, "batch.balance=attention"),
    "shuffle.order": ({}, "shuffle.order=stored"),
    "shuffle.block": ({}, "shuffle.block=4"),
    "shuffle.pool": ({}, "shuffle.pool=10"),
    "shuffle.window": ({"shuffle": {"order": "id_hash"}}, "shuffle.window=30"),
    "mix.by": (MIXED, "mix.by=positions"),
    "mix.temperature": (MIXED, "mix.temperature=0.3"),
    "stages.step": (STAGED, "stages.0.step=2"),
    "stages.positions": (MIXED | {"stages": [{"positions": 1, "batch": {"rows": 2}}]}, "stages.0.positions=900"),
    "stages.batch": (STAGED, "stages.0.batch.rows=3"),
    "stages.weights": (STAGED, "stages.0.weights={a: 30}"),
    "stages.temperature": (STAGED, "stages.0.temperature=0.2"),
}
REFUSED = {"sources.convert", "batch.side_lengths"}
WITHOUT_EFFECT = [
    ({"mix": {"temperature": 2}}, "mix.temperature"),
    ({"mix": {"by": "positions"}}, "`mix` needs"),
    ({"batch": {"rows": 4, "length": 128, "mode": "pad", "max_segments": 2}}, "max_segments"),
    ({"batch": {"rows": 4, "length": 128, "buckets": 2}}, "buckets"),
    ({"shuffle": {"order": "id_hash", "pool": 9}}, "pool"),
    ({"shuffle": {"block": 16, "pool": 9}}, "at least `block`"),
    ({"dropout": {"reference": 0.5}}, "no 'reference' to drop"),
    ({"augment": {"speed": 0.9}}, "augment.speed"),
    ({"stages": [{"step": 1, "weights": {"web": 1}}]}, "no source is named 'web'"),
    ({"stages": [{"step": 1, "temperature": 2}]}, "needs a mixture"),
    ({"stages": [{"step": 1}]}, "none of them"),
]


def keys_of(model, prefix=""):
    """The dotted keys of a config's model. A source's copies of the top's keys, and second filters, count once."""
    for name, field in model.model_fields.items():
        key, inner = prefix + (field.alias or name), list(models_in(field.annotation))
        if prefix == "sources." and name in SharedKeys.model_fields:
            continue
        yield from keys_of(inner[0], f"{key}.") if inner and key not in ("context.loss", "filter.not") else [key]


def models_in(annotation):
    if typing.get_origin(annotation) is None and isinstance(annotation, type):
        yield from [annotation] * issubclass(annotation, pydantic.BaseModel)
    for each in typing.get_args(annotation):
        yield from models_in(each)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("keys"), np.random.default_rng(0)
    fields = SPEECH | {"codes": SPEECH["codes"] | {"frame_rate": 10}}
    fields |= {"call": {"kind": "string"}, "next": {"kind": "string"}, "turn": {"kind": "number"}}
    for name, frames in [("a", (1, 40)), ("b", (1, 9))]:
        rows = [
            row | {"call": f"c{i // 4}", "turn": -i % 4, "next": f"{name}-{i ^ 1}", "split": ["train", "val"][i >= 60]}
            for i, row in enumerate(clips(70, prefix=name, frames=frames))
        ]
        write(folder / name, rows, fields)
    for name in ("waves", "rooms"):
        rows = [
            {key: {"array": rng.uniform(-0.2, 0.2, 800).astype("f"), "sampling_rate": 8000} for key in TWO_WAVES}
            | {"split": ["train", "val"][i >= 8]}
            for i in range(10)
        ]
        fields = {key: {"kind": "audio", "sample_rate": 8000} for key in TWO_WAVES}
        converters.convert({"source": iter(rows), "output": folder / name, "fields": fields, "split": "split"})
    (folder / "ids.csv").write_text("id,other\na-1,a-2\na-3,a-4\n")
    return folder


def first_batches(config, overrides=()):
    base = {"sources": [{"path": "a"}], "layout": "higgs_v3", "batch": {"rows": 4, "length": 128}}
    run = jaxdata.Pipeline.from_config(base | config, overrides)
    batches = itertools.islice(run.host_batches(threads=0), 4)
    return [{name: (array.shape, array.tobytes()) for name, array in batch.items()} for batch in batches]


def test_every_key_has_a_case():
    assert sorted(keys_of(PipelineConfig)) == sorted([*CASES, *CHANGE_NOTHING])


@pytest.mark.parametrize("key", CASES)
def test_another_value_gives_other_batches_or_a_refusal(folder, monkeypatch, key):
    monkeypatch.chdir(folder)
    config, override = CASES[key]
    if key in REFUSED:
        with pytest.raises(jaxdata.ConfigError, match=key.split(".")[-1]):
            first_batches(config, [override])
        return
    changed = first_batches(config, [override])
    assert changed != first_batches(config)
    top, _, _ = override.partition("=")
    if top.split(".")[0] in SharedKeys.model_fields and top.split(".")[0] not in config and "sources" not in config:
        assert first_batches(config, [f"sources.0.{override}"]) == changed


@pytest.mark.parametrize(("config", "message"), WITHOUT_EFFECT)
def test_a_key_that_can_have_no_effect_is_refused(folder, monkeypatch, config, message):
    monkeypatch.chdir(folder)
    with pytest.raises(jaxdata.ConfigError, match=message):
        first_batches(config)
