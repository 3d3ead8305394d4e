"""Tokenizers, templates, language tags and special tokens, against the tokenizer called directly."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import jaxdata
from jaxdata.store.format.tokenizer import load_tokenizer
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.text import fast
from jaxdata.text.encoder import Encoder
from tests.converters.sources import column, convert, ledger, train_tokenizer, write

STYLES = pytest.mark.parametrize("style", ["bytes", "metaspace"])


def ids_of(tmp_path, rows, tokenizer=None, **keys):
    field = {"kind": "text", "tokenizer": tokenizer or tmp_path / "tokenizer", **keys}
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    return column(convert(rows, tmp_path / "out", {"text": field}, overwrite=True), "text")


def texts_of(tmp_path, rows, **keys):
    return [bytes(ids).decode() for ids in ids_of(tmp_path, rows, "bytes", **keys)]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_ids_are_the_tokenizers_own_uncut_and_without_its_special_tokens(tmp_path):
    tokenizer = train_tokenizer(tmp_path / "tokenizer")
    texts = ["the stone and the paper, çay", "", " one\r\n"]
    wanted = [encode(tokenizer, text) for text in texts]
    identity = load_tokenizer(tmp_path / "tokenizer")[1].identity
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(tmp_path / "tokenizer/tokenizer.json"))
    assert ids_of(tmp_path, texts) == wanted
    snapshot = Snapshot(tmp_path / "out")
    info = snapshot.fields["text"].tokenizer
    assert (info.prefix, info.suffix, info.eos, info.identity) == ((0,), (), 1, identity)
    assert snapshot.fields["text"].size == tokenizer.get_vocab_size()
    assert encode(snapshot.tokenizer("text"), texts[0]) == wanted[0]
    assert load_tokenizer(tmp_path / "out" / info.file)[1].identity == identity


def test_eos_comes_from_the_tokenizers_settings_or_the_field(tmp_path):
    train_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|audio|>"}}))
    for keys, eos in [({}, 2), ({"eos": 7}, 7), ({"eos": "<s>"}, 0)]:
        ids_of(tmp_path, ["a"], **keys)
        assert Snapshot(tmp_path / "out").fields["text"].tokenizer.eos == eos


@STYLES
def test_a_spelled_special_token_stays_text_unless_allowed(tmp_path, style):
    tokenizer = train_tokenizer(tmp_path / "tokenizer", style)
    text = "one </s> two<|audio|>three"
    (plain,) = ids_of(tmp_path, [text])
    assert not {1, 2} & set(plain)
    assert "".join(map(tokenizer.id_to_token, plain)).endswith("two<|audio|>three")
    (one,) = ids_of(tmp_path, [text], allow_special=["<|audio|>"])
    assert (one.count(1), one.count(2)) == (0, 1)
    assert ids_of(tmp_path, [text], allow_special=["</s>", "<|audio|>"]) == [encode(tokenizer, text)]
    with pytest.raises(jaxdata.ConfigError, match=r"Did you mean '<\|audio\|>'"):
        ids_of(tmp_path, [text], allow_special=["<|audi|>"])


def test_a_special_token_in_the_models_own_vocabulary_stays_text_too(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<eos>": 1, "a": 2, "far": 4}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["?", "<eos>"])
    tokenizer.save(str(tmp_path / "words.json"))
    (ids,) = ids_of(tmp_path, [{"x": "far <eos> a"}], tmp_path / "words.json", template="{x} <eos>")
    assert (ids[0], ids[-2:], ids.count(1)) == (4, [2, 1], 1)


@STYLES
def test_a_template_is_tokenised_as_one_string_and_only_its_own_special_tokens_count(tmp_path, style):
    tokenizer = train_tokenizer(tmp_path / "tokenizer", style)
    rows = [{"a": {"b": "ne"}, "c": "per"}, {"a": {"b": "<|audio|>"}, "c": "</s>"}, {"a": {"b": "</"}, "c": "s>"}]
    first, *others = ids_of(tmp_path, rows, template="<s>sto{a.b}<|audio|>pa{c} {a.b}{c}")
    assert first == encode(tokenizer, "<s>stone<|audio|>paper neper")
    assert [[each for each in ids if each < 3] for ids in others] == [[0, 2], [0, 2]]


def test_template_values_are_never_evaluated(tmp_path):
    rows = [
        {"text": "{text.__class__} %s", "n": 3, "scores": {"b": 0.5, "a": "x", "c": None}},
        {"text": "", "n": None},
    ]
    keys = {"template": "{{{text}}} {n}\n{scores}", "defaults": {"n": None, "scores": "-"}}
    assert texts_of(tmp_path, rows, **keys) == ["{{text.__class__} %s} 3\na: x\nb: 0.5", "{} None\n-"]


def test_a_null_in_a_template_needs_a_default(tmp_path):
    fields = {"text": {"kind": "text", "tokenizer": "bytes", "template": "{a}{b}"}}
    report = convert([{"a": "x", "b": "y"}, {"a": "x"}], tmp_path, fields, max_rejected=1)
    assert column(report, "text") == [list(b"xy")]
    assert "defaults: {b:" in ledger(report)[0]["detail"]


def test_language_tags_give_kanis_prompts(tmp_path):
    cases = json.loads((Path(__file__).parents[1] / "golden/kani.json").read_text())["cases"]
    rows = [{"text": case["inputs"]["row"]["text"], "lang": case["inputs"]["language_tag"]} for case in cases]
    prompts = [case["expected"]["prompt_text"] for case in cases]
    assert {None, ""} < {row["lang"] for row in rows}
    assert texts_of(tmp_path, rows, language_from="lang") == prompts
    assert [texts_of(tmp_path, [row], language_tag=row["lang"])[0] for row in rows] == prompts


def test_tags_become_their_given_ids(tmp_path):
    ids = ids_of(tmp_path, ["[S1] ä [S2][S3]"], "bytes", tags={"[S1]": 1, "[S2]": 300})
    assert ids == [[1, *" ä ".encode(), 300, *b"[S3]"]]
    assert encode(load_tokenizer("bytes")[0], "ä <0x41>音") == list("ä <0x41>音".encode())


def test_tags_and_words_keep_their_ids_in_a_vocabulary_with_gaps(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 4, "b": 5, "c": 90}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "gaps.json"))
    ids = ids_of(tmp_path, ["a b [far] c d", "c"], tmp_path / "gaps.json", tags={"[far]": 10**6})
    assert ids == [[4, 5, 10**6, 90, 0], [90]]


@pytest.mark.parametrize("form", ["lines", "list", "mapping"])
def test_a_vocabulary_file_maps_characters_and_tags_and_rejects_others(tmp_path, form):
    tokens = ["<pad>", " ", "a", "ç", "[laugh]"]
    text = {
        "lines": "\ufeff" + "\r\n".join(tokens) + "\r\n",
        "list": json.dumps(tokens),
        "mapping": json.dumps({token: i for i, token in enumerate(tokens)}),
    }[form]
    file = write(tmp_path / ("v.txt" if form == "lines" else "v.json"), text.encode())
    fields = {"text": {"kind": "text", "tokenizer": file}}
    report = convert([{"text": "aç [laugh]a"}, {"text": "ab"}], tmp_path / "out", fields, max_rejected=1)
    assert (column(report, "text"), report.reasons) == ([[2, 3, 1, 4, 2]], {"text_encoding_error": 1})
    assert "'b'" in ledger(report)[0]["detail"]


@STYLES
def test_a_long_document_is_tokenised_as_if_whole(tmp_path, style):
    tokenizer = train_tokenizer(tmp_path / "tokenizer", style)
    words = ["the", " stone", " and", " ", "\n\n", ",", "paper", ".", "  Text:"]
    text = "".join(np.random.default_rng(0).choice(words, 60_000))
    assert ids_of(tmp_path, [text, "the" * 30_000]) == [encode(tokenizer, text), encode(tokenizer, "the" * 30_000)]


PIECES = [*"aB'3.-   \n\r\t\x1c\x85\xa0\u2003\u3000\u180e_<t>", "'s", "12", "=\u0338", "<t>", "<l>", "<x1>", "<|s1|>"]
PIECES += [*"é\u0301Σ音\U0001f600½²٣\U00011de0\x04"]
PRE = tokenizers.pre_tokenizers
SPLITTERS = [
    PRE.ByteLevel(add_prefix_space=False),
    *(
        PRE.Sequence([PRE.Split(tokenizers.Regex(pattern), "isolated"), PRE.ByteLevel(False, use_regex=False)])
        for pattern in fast.PATTERNS
    ),
    PRE.Sequence([PRE.Digits(individual_digits=True), PRE.ByteLevel(add_prefix_space=False)]),
]


def trained(splitter, normalizer=None, strips=False):
    """On the test's own alphabet, so that it has merges across every kind of boundary. It lacks the byte 4."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    texts = map("".join, np.random.default_rng(0).choice(PIECES[:-1], (500, 20)))
    alphabet = [each for each in PRE.ByteLevel.alphabet() if each != "\u0104"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(["<t>", "<x1>", tokenizers.AddedToken("<l>", lstrip=True) if strips else "  "])
    tokenizer.add_special_tokens([tokenizers.AddedToken("<|s1|>", rstrip=strips)])
    return tokenizer


@pytest.mark.parametrize("normalizer", [None, tokenizers.normalizers.NFC()])
@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("splitter", SPLITTERS)
def test_the_fast_library_gives_the_tokenizers_own_ids(splitter, normalizer, strips):
    tokenizer = trained(splitter, normalizer, strips)
    texts = list(map("".join, np.random.default_rng(1).choice(PIECES, (1000, 8))))
    encoder = Encoder(tokenizers.Tokenizer.from_str(tokenizer.to_str()))
    if normalizer:  # a mark may be made before or after the first text
        encoder.marker(encoder.specials)("<|s1|>")
    assert encoder._fast is not None
    for as_text in (True, False):
        tokenizer.encode_special_tokens = as_text
        given = texts if as_text else list(map(encoder.marker(encoder.specials), texts))
        tokens = encoder.encode(given, pytest.fail)
        found = [each.tolist() for each in np.split(tokens.values, np.cumsum(tokens.lengths)[:-1])]
        assert found == [encode(tokenizer, each) for each in texts]


def test_other_tokenizers_keep_to_their_own_library(tmp_path):
    other_pattern = PRE.Sequence(
        [PRE.Split(tokenizers.Regex(r"\p{L}+"), "isolated"), PRE.ByteLevel(False, use_regex=False)]
    )
    others = [
        trained(other_pattern),
        trained(PRE.ByteLevel(True)),
        trained(SPLITTERS[0], tokenizers.normalizers.NFKC()),
    ]
    assert not any(map(fast.FastTokenizer.like, [*others, train_tokenizer(tmp_path, "metaspace")]))
