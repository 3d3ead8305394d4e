import json
import statistics
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import jaxdata
from tests.converters.corpora import producers
from tests.converters.corpora.producers import kani_entry, kani_rows, text_of

GOLDEN = json.loads((Path(__file__).parents[2] / "golden/kani.json").read_text())


def convert(tmp_path, entries, limit=None, **keys):
    mix = {"max_duration_sec": limit, "lenght_statistics": True, "hf_datasets": entries}
    (tmp_path / "dataset_config.yaml").write_text(yaml.safe_dump(mix))
    keys = {"tokenizer": "bytes", "max_rejected": 0, "overwrite": True} | keys
    return producers.convert(tmp_path / "dataset_config.yaml", tmp_path / "out", **keys)


def test_sets_are_concatenated_with_their_own_tags(tmp_path, datasets):
    entries = []
    for case in GOLDEN["cases"]:
        datasets.Dataset.from_list([case["inputs"]["row"]]).save_to_disk(tmp_path / case["name"])
        entries.append(kani_entry(case["name"], language_tag=case["inputs"]["language_tag"]))
    _, examples, _ = convert(tmp_path, entries)
    for case, example in zip(GOLDEN["cases"], examples.values(), strict=True):
        assert text_of(example["text"]) == case["expected"]["prompt_text"]
        assert example["codes"].T.tolist() == [case["inputs"]["row"][f"nano_layer_{k}"] for k in (1, 2, 3, 4)]
        assert example["speaker_emb"].tolist() == case["expected"]["speaker_emb"]
        assert example["encoded_len"] == case["expected"]["encoded_len"]
    codes = jaxdata.open(tmp_path / "out", "train").fields["codes"]
    assert (codes.size, codes.frame_rate) == (4032, 12.5)


@pytest.mark.parametrize("case", GOLDEN["filters"], ids=lambda case: case["name"])
def test_the_duration_filter_is_upstreams_and_is_counted(tmp_path, datasets, case):
    datasets.Dataset.from_list(kani_rows(case["inputs"]["encoded_len"])).save_to_disk(tmp_path / "set")
    _, examples, rejected = convert(tmp_path, [kani_entry("set")], case["inputs"]["max_dur"])
    assert [each["encoded_len"] for each in examples.values()] == case["expected"]["kept_encoded_len"]
    assert list(rejected.values()) == ["over_max_duration"] * (3 - len(examples))


def test_max_len_is_a_seeded_subset_after_the_filter_and_statistics_follow_both(tmp_path, datasets):
    dataset = datasets.Dataset.from_list(kani_rows(range(1, 51)))
    dataset.save_to_disk(tmp_path / "one")
    dataset.save_to_disk(tmp_path / "many", num_shards=4)
    report, examples, rejected = convert(tmp_path, [kani_entry("one", max_len=10)], 2)
    kept = [each["encoded_len"] for each in examples.values()]
    assert len(kept) == 10 and max(kept) <= 25 and kept != list(range(1, 11))
    assert sorted(rejected.values()) == ["over_max_duration"] * 25 + ["over_max_len"] * 15
    assert list(convert(tmp_path, [kani_entry("many", max_len=10)], 2)[1]) == list(examples)
    assert list(convert(tmp_path, [kani_entry("one", max_len=10)], 2, options={"seed": 1})[1]) != list(examples)
    assert len(convert(tmp_path, [kani_entry("one", max_len=99)], 2)[1]) == 25
    assert report.accounting["total_samples"] == 10
    for name, values in [("encoded_length", kept), ("duration_seconds", [n / 12.5 for n in kept])]:
        spread = dict(report.accounting[name])
        quartiles = dict(zip(("q25", "q50", "q75"), statistics.quantiles(values, method="inclusive"), strict=True))
        assert spread.pop("quartiles") == pytest.approx(quartiles)
        ways = {"mean": statistics.mean, "std": statistics.pstdev, "min": min, "max": max, "median": statistics.median}
        assert spread == pytest.approx({key: way(values) for key, way in ways.items()})


def test_each_set_names_its_own_columns_and_split(tmp_path, datasets):
    rows = kani_rows([3, 4, 5])
    rows[1]["nano_layer_2"][0], rows[2]["text"] = 4032, None
    table = pa.Table.from_pylist(rows).rename_columns({"text": "said", "nano_layer_1": "c1", "encoded_len": "n"})
    (tmp_path / "repo").mkdir()
    pq.write_table(table.append_column("text", pa.array(["no"] * 3)), tmp_path / "repo/test.parquet")
    entry = kani_entry("repo", split="test", text_col_name="said", nano_layer_1="c1", encoded_len="n")
    entries = [entry | {"language_tag": "DE"}, entry | {"split": "test[:1]", "speaker_emb": None}]
    _, examples, rejected = convert(tmp_path, entries, max_rejected=1)
    assert [text_of(each["text"]) for each in examples.values()] == ["de: clip 0", "clip 0"]
    assert rejected == {"0/test/1": "code_out_of_range", "0/test/2": "null_value"}
    np.testing.assert_array_equal(examples["1/test/0"]["codes"][:, 0], rows[0]["nano_layer_1"])
    assert examples["1/test/0"]["speaker_emb"] is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text_col_name": "txt"}, "hf_datasets.0: set has no column 'txt'. Did you mean 'text'"),
        ({"max_length": 3}, "unknown key 'max_length'. Did you mean 'max_len'"),
        ({"language_tag": False}, "language_tag: .* found False"),
    ],
)
def test_mistakes_name_their_key(tmp_path, datasets, keys, message):
    datasets.Dataset.from_list(kani_rows([3])).save_to_disk(tmp_path / "set")
    with pytest.raises(jaxdata.Error, match=message):
        convert(tmp_path, [kani_entry("set", **keys)])
