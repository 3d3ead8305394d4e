"""Fill in the middle: each document can be put together again, and the draws follow their rates."""

import collections

import numpy as np
import pytest
import tokenizers

import converters
import jaxdata
from jaxdata.store.format.tokenizer import load_tokenizer
from tests.fixtures import write
from tests.runs import assert_same, joined, pipeline, unpack

PREFIX, SUFFIX, MIDDLE, EOS = 9001, 9002, 9003, 9000
ROWS = {str(n): list(range(100 * n, 101 * n)) for n in range(1, 25)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows = [{"id": id, "text": text} for id, text in ROWS.items()]
    return write(tmp_path_factory.mktemp("fim"), rows, {"text": {"kind": "tokens", "size": 9000}})


def layout(**fim):
    return {"name": "text", "eos": EOS, "fim": {"tokens": [PREFIX, SUFFIX, MIDDLE], **fim}}


def restored(tokens):
    """The document in its first order, and the lengths of what stands after each of the three markers."""
    if tokens[0] != PREFIX:
        return tokens, None
    suffix, middle = tokens.index(SUFFIX), tokens.index(MIDDLE)
    first, second, third = tokens[1:suffix], tokens[suffix + 1 : middle], tokens[middle + 1 :]
    return first + third + second, (len(first), len(second), len(third))


@pytest.mark.parametrize("mode", ["pack", "pad", "bucket"])
def test_documents_are_rearranged_at_their_rate_and_lose_nothing(path, mode):
    run, cuts = (
        pipeline(path, layout=layout(rate=0.7), mode=mode, length=64, rows=16, epochs=20),
        collections.defaultdict(list),
    )
    for segment, found in unpack(run):
        assert found["inputs"][1:].tolist() == found["targets"][:-1].tolist() and found["targets"][-1] == EOS
        document, pieces = restored(found["inputs"].tolist())
        assert document == ROWS[segment.id]
        cuts[segment.id].append(pieces)
    drawn = [pieces for own in cuts.values() for pieces in own if pieces]
    assert len(drawn) / 480 == pytest.approx(0.7, abs=0.07) and len(set(cuts["24"])) > 8
    assert np.sum(drawn, axis=0) / np.sum(drawn) == pytest.approx([1 / 3] * 3, abs=0.06)
    assert_same(joined([next(iter(run.host_batches(host, 2))) for host in range(2)]), run.batch_at(0))


def test_the_suffix_can_come_first(path):
    for segment, found in unpack(pipeline(path, layout=layout(rate=1, suffix_first=1))):
        document, (first, _, _) = restored(found["inputs"].tolist())
        assert document == ROWS[segment.id] and first == 0


@pytest.mark.parametrize(("mode", "too_long"), [("stream", "error"), ("pack", "split")])
def test_every_token_comes_once_where_documents_cross_rows(path, mode, too_long):
    run = pipeline(path, layout=layout(rate=0.5), mode=mode, too_long=too_long, length=7)
    batch = joined(list(run.host_batches()))
    counts = collections.Counter(batch["inputs"][batch["segment_ids"] > 0].tolist())
    if mode == "stream":  # a row's last token is only a label
        counts.update(token for token in batch["targets"][:, -1].tolist() if token > 0)
    counts.pop(EOS, None)
    assert 0 < counts.pop(PREFIX) == counts.pop(SUFFIX) == counts.pop(MIDDLE) < len(ROWS)
    assert counts == collections.Counter(token for text in ROWS.values() for token in text)


@pytest.mark.parametrize("form", ["<|fim_{}|>", "<fim_{}>", "<{}>"])
def test_the_markers_come_from_the_tokenizer(tmp_path, form):
    tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
    tokenizer.add_special_tokens([form.format(piece) for piece in ("prefix", "suffix", "middle")])
    tokenizer.save(str(tmp_path / "t.json"))
    text = {"kind": "text", "tokenizer": str(tmp_path / "t.json"), "eos": 0}
    converters.convert({"source": iter([{"text": "abc"}]), "output": str(tmp_path / "d"), "fields": {"text": text}})
    config = {"layout": {"name": "text", "fim": {"rate": 1}}}
    if "fim" not in form:
        with pytest.raises(jaxdata.ConfigError, match=r'specials: {"<\|fim_prefix\|>": ID'):
            pipeline(str(tmp_path / "d"), **config)
        return
    run = pipeline(str(tmp_path / "d"), **config)
    assert run.batch_at(0)["inputs"][0, 0] == tokenizer.token_to_id(form.format("prefix"))
    assert run.layout.prompt("abc")["inputs"].tolist() == tokenizer.encode("abc").ids


def test_the_end_of_a_document_is_still_what_stops_a_model(path):
    applied = pipeline(path, layout=layout()).layout
    assert np.flatnonzero(applied.allowed(3))[-2:].tolist() == [8999, EOS]
    assert applied.decode([5, 6, EOS, 7]).tolist() == [5, 6]


def test_a_key_that_the_preset_sets_itself_is_refused(path):
    with pytest.raises(jaxdata.ConfigError, match=r"sets `fim\.when` itself"):
        pipeline(path, layout={"name": "text", "fim": {"when": "text"}})
