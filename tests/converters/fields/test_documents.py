"""A document ends with one end token, its text is kept compressed, and a prompt is tokenised as it was."""

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.text import prompt_encoder
from tests.converters.sources import column, convert, train_tokenizer, write


def trained_documents(report):
    """The ids of each document as the `text` layout gives them."""
    batch = {"mode": "pad", "rows": report.written, "length": 16}
    arrays = jaxdata.Pipeline.from_config(
        {"sources": [report.output], "layout": "text", "shuffle": False, "batch": batch}
    ).batch_at(0)
    return [
        [inputs[0], *targets[targets >= 0]] for inputs, targets in zip(arrays["inputs"], arrays["targets"], strict=True)
    ]


@pytest.mark.parametrize("chance", [0, 0.3, 0.8, 1])
def test_a_row_of_tokens_is_trained_with_one_end_token_however_it_ends(tmp_path, chance):
    rng = np.random.default_rng(0)
    documents = [[*rng.integers(5, 9, rng.integers(0, 6)).tolist(), 3] for _ in range(30)]
    rows = [{"text": each + [7] * int(rng.random() < chance) * rng.integers(1, 3)} for each in documents]
    report = convert(rows, tmp_path, {"text": {"kind": "tokens", "vocab_size": 9, "eos": 7}})
    assert trained_documents(report) == [[*each, 7] for each in documents]


@pytest.mark.parametrize(
    ("texts", "keys"),
    [
        (["a", "a"], {"template": "{text}</s>"}),
        *((["a</s>", "a", each], {"allow_special": ["</s>"]}) for each in ("a", "a</s>")),
    ],
)
def test_text_is_trained_with_one_end_token_however_it_ends(tmp_path, texts, keys):
    a = train_tokenizer(tmp_path).token_to_id("a")
    report = convert(
        [{"text": each} for each in texts], tmp_path / "out", {"text": {"kind": "text", "tokenizer": tmp_path, **keys}}
    )
    assert [[each for each in ids if each] for ids in trained_documents(report)] == [[a, 1]] * len(texts)


def test_text_that_is_written_out_for_the_model_is_asked_about(tmp_path):
    train_tokenizer(tmp_path)
    rows, field = [{"text": "<s>a</s>"}] * 10, {"kind": "text", "tokenizer": tmp_path}
    with pytest.raises(jaxdata.ConfigError, match=r"allow_special=\['</s>', '<s>'\]"):
        convert(rows, tmp_path / "out", {"text": field})
    assert min(column(convert(rows, tmp_path / "out", {"text": field | {"allow_special": []}}), "text")[0]) > 2


def test_the_configs_tokenizer_is_recorded_for_the_ids_of_the_text_alone(tmp_path):
    size = train_tokenizer(tmp_path / "model").get_vocab_size()
    rows = [{"input_ids": [5, last], "durations": [900, 1]} for last in (6, size)]
    report = convert(rows, tmp_path / "out", {}, tokenizer=tmp_path / "model", max_rejected=1)
    fields = jaxdata.open(report.output).fields
    assert (fields["input_ids"].end_token, fields["durations"].tokenizer, report.reasons) == (
        1,
        None,
        {"token_out_of_range": 1},
    )
    with pytest.raises(jaxdata.ConfigError, match="tokenizer has no effect"):
        convert([{"n": 1}], tmp_path / "other", {"n": "number"}, tokenizer="bytes")


def test_raw_text_is_compressed_or_left_out(tmp_path):
    texts = [f"the stone and the paper {number}. " * 40 for number in range(50)]
    source = write(tmp_path / "a.jsonl", [{"text": each} for each in texts])
    kept, bare = (
        Snapshot(convert(source, tmp_path / str(raw), {}, tokenizer="bytes", raw_text=raw).output)
        for raw in (True, False)
    )
    (shard,) = kept.manifest.shards
    assert read_raw_text(kept.location, shard, "text")["text"].to_pylist() == texts
    assert 10 * shard.files[shard.raw_text["text"]].size < sum(map(len, texts))
    assert not bare.manifest.shards[0].raw_text
    again = converters.convert(tmp_path / "False/config.yaml", [f"output={tmp_path / 'again'}"])
    assert not Snapshot(again.output).manifest.shards[0].raw_text


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"template": "<s>{speaker}: {text}<|audio|>", "defaults": {"speaker": "nobody"}},
        {"language_tag": "EN", "tags": {"[S1]": 7}, "allow_special": ["<|audio|>"]},
        {"language_from": "speaker"},
    ],
)
def test_a_prompt_gets_the_ids_that_the_conversion_gave(tmp_path, keys):
    train_tokenizer(tmp_path)
    text = "the [S1] stone<|audio|> </s>."
    rows = [{"text": text, "speaker": None}, {"text": text, "speaker": "Ann"}]
    report = convert(rows, tmp_path / "out", {"text": {"kind": "text", "tokenizer": tmp_path, **keys}})
    encode = prompt_encoder(Snapshot(report.output), "text")
    second = rows[1] if "speaker" in str(keys) else text
    assert [encode(text).tolist(), encode(second).tolist()] == column(report, "text")
    assert encode(text, beside=rows[1] | {"codes": 1}).tolist() == column(report, "text")[1]
    with pytest.raises(jaxdata.DataError, match="from the columns"):
        encode({"text": text, "mood": "glad"})
