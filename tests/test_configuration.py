import pytest

import jaxdata
from jaxdata import configuration
from tests.fixtures import clips, write
from tests.runs import assert_same, pipeline

CONFIG = "sources: [{path: data}]\nlayout: {name: higgs_v3}\n\nbatch: {mode: pack, rows: 4, length: 256}\n"


@pytest.mark.parametrize(
    "saved", [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), CONFIG.encode("utf-16")]
)
def test_a_config_is_read_as_editors_save_it_with_paths_from_its_folder(tmp_path, saved):
    path = write(tmp_path / "data", clips(9))
    (tmp_path / "run.yaml").write_bytes(saved)
    loaded = jaxdata.Pipeline.from_config(tmp_path / "run.yaml", ["batch.rows=2", "sources.0.split=train"])
    assert_same(loaded.batch_at(0), pipeline(path, rows=2).batch_at(0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "'seed' is given twice"),
        ("- a\n", "expected a YAML mapping"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "may nest 32 levels"),
        ("a: &a [*a]", "aliases written out"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
            "aliases written out",
        ),
    ],
    ids=range(6),
)
def test_an_ambiguous_or_oversized_config_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(jaxdata.ConfigError, match=message):
        configuration.load(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("typed", "respelt"),
    [("010", "8"), ("no", "False"), ("1_2", "12"), ("1.10", "1.1"), ("1:30", "90"), ("0x1F", "31")],
)
def test_a_name_in_a_filter_is_compared_as_it_was_typed(tmp_path, typed, respelt):
    rows = [row | {"group": (typed, respelt)[i % 2]} for i, row in enumerate(clips(8))]
    write(tmp_path / "data", rows)
    (tmp_path / "plain.yaml").write_text(CONFIG)
    (tmp_path / "filtered.yaml").write_text(CONFIG + f"filter:\n  group:\n    not:\n      - {typed}\n")
    for file, overrides in (("plain.yaml", [f"filter.group.not=[{typed}]"]), ("filtered.yaml", [])):
        loaded = jaxdata.Pipeline.from_config(tmp_path / file, overrides)
        seen = {name for step in range(loaded.num_steps) for row in loaded.explain(step) for name in row}
        assert seen == {row["id"] for row in rows[1::2]}


def test_numbers_flags_and_dates_in_a_filter():
    overrides = ["filter={a: {min: 1.50}, b: [7, 0.5, true, 2027-01-02], c: null}", "seed=0x10"]
    assert configuration.load({}, overrides)[0] == {
        "filter": {"a": {"min": 1.5}, "b": [7, 0.5, True, "2027-01-02"], "c": None},
        "seed": 16,
    }


def test_a_source_may_name_a_conversion_and_a_tokenizer_is_checked(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    (tmp_path / "convert.yaml").write_text(
        "{source: a.jsonl, output: data, fields: {text: {kind: text, tokenizer: bytes}}}"
    )
    (tmp_path / "letters.txt").write_text("o\nn\ne\nt\nw\n")
    source, layout = {"convert": str(tmp_path / "convert.yaml")}, {"name": "text", "eos": 0}
    first = pipeline(source, layout=layout, shuffle=False, tokenizer="bytes").batch_at(0)
    assert bytes(first["inputs"][0, :6].tolist()) == b"onetwo"
    written = (tmp_path / "data/manifest.json").stat().st_mtime_ns
    with pytest.raises(jaxdata.ConfigError, match=r"tokenizer is .*letters.txt .* in the config, and bytes"):
        pipeline(source, layout=layout, tokenizer=str(tmp_path / "letters.txt"))
    assert (tmp_path / "data/manifest.json").stat().st_mtime_ns == written


def test_paths_of_an_inline_conversion_start_at_the_pipelines_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": [1, 2, 3]}\n')
    conversion = "{source: a.jsonl, output: data, fields: {text: tokens}}"
    (tmp_path / "run.yaml").write_text(f"sources: [convert: {conversion}]\nlayout: text\nbatch: {{rows: 1, length: 2}}")
    assert jaxdata.Pipeline.from_config(tmp_path / "run.yaml").batch_at(0)["targets"].tolist() == [[2, 3]]
    assert len(jaxdata.open(tmp_path / "data")) == 1
