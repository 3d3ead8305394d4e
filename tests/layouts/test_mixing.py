"""Several tasks in one vocabulary: which ids may be shared, which arrays a mixture has, and sampling from each."""

import numpy as np
import pytest
import tokenizers

import jaxdata
from jaxdata.store.format.tokenizer import load_tokenizer
from tests.fixtures import clips
from tests.layouts.test_golden import codes, convert
from tests.runs import pipeline, unpack

START, STOP, EOS, FIRST_CODE = 256, 257, 258, 259
TEXT, CODES = {"text": "text"}, {"codes": "codes", "offset": "<c0>"}
TTS = {"parts": [TEXT, {"tokens": "<start>"}, CODES, {"tokens": "<stop>"}], "loss": "audio"}
ASR = {"parts": [CODES | {"loss": False}, {"tokens": "<start>", "loss": False}, TEXT, {"tokens": "<stop>"}]}
ROWS = [row | {"text": f"clip {number}"} for number, row in enumerate(clips(6, codebooks=4, size=8, frames=(2, 9)))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Speech, bare audio and plain text. The tokenizer has the 256 bytes, three markers and a token for each code."""
    folder = tmp_path_factory.mktemp("mixing")
    tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
    tokenizer.add_special_tokens(["<start>", "<stop>", "</s>", *(f"<c{code}>" for code in range(32))])
    tokenizer.save(str(folder / "t.json"))
    text, frames = {"kind": "text", "tokenizer": str(folder / "t.json")}, codes(4, 8)
    rows = [row | {"codes": row["codes"].tolist(), "other": row["codes"][:, :1].tolist()} for row in ROWS]
    chat = [{"id": "chat", "input_ids": [5, 6, 7, 8, EOS], "labels": [-100, -100, 7, 8, EOS]}]
    return {
        "speech": convert(folder / "speech", rows, {"text": text, "codes": frames, "other": codes(1, 8)}),
        "audio": convert(folder / "audio", rows, {"codes": frames}),
        "text": convert(folder / "text", [{"id": "doc", "text": "abc"}], {"text": text}),
        "chat": convert(folder / "chat", chat, {}),
    }


def mixture(*sources, **config):
    return pipeline(*({"path": path, "layout": layout, "weight": 1} for path, layout in sources), **config)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([TEXT, {"codes": "codes"}], r"codebook 0 .*\(ids 0 to 7\) and ordinary tokens .* `offset` of 291"),
        ([TEXT, {"codes": "codes", "offset": 250}], "ids 250 to 257.* and ordinary tokens"),
        ([TEXT, {"tokens": 65}], "literal token 65 and ordinary tokens.*`ordinary: true`"),
        ([TEXT, {"codes": "codes", "pattern": "parallel", "token": 65}], "literal token 65"),
        ([TEXT, CODES, {"tokens": FIRST_CODE + 31}], "literal token 290 and codebook 3"),
        ([{"tokens": 300}, {"codes": "codes", "offset": 300}], "literal token 300 and codebook 0"),
        ([CODES, {"codes": "other", "offset": FIRST_CODE}], "field 'codes'.* and codebook 0 of field 'other'"),
        ([CODES, {"codes": "codes", "offset": FIRST_CODE + 8}], "codebook 1 .* and codebook 0"),
        ([TEXT, {"tokens": ["one", "two"]}], "'one' .id 400. and the token 'two'"),
    ],
)
def test_an_id_with_two_meanings_is_refused(data, parts, message):
    specials = {"one": 400, "two": 400} if "'one'" in message else {}
    with pytest.raises(jaxdata.ConfigError, match=message):
        pipeline(data["speech"], layout={"parts": parts, "specials": specials})


@pytest.mark.parametrize(
    ("parts", "tokens"),
    [
        ([TEXT, {"tokens": [START, 400]}, CODES], 401),
        ([TEXT, {"tokens": 10, "ordinary": True}, {"string": "\n"}, {"tokens": "<0x41>"}], 291),
        ([TEXT, {"codes": "codes", "table": 1}], 291),
        ([TEXT, {"codes": "codes", "offset": 300, "stride": 0}, {"codes": "other", "offset": 308}], 316),
        ([TEXT, {"codes": "codes", "offset": 300, "first_codebooks": 2}], 316),
        ([{"tokens": 1}, {"codes": "codes"}], 32),
    ],
)
def test_ids_that_are_told_apart_are_accepted_and_counted(data, parts, tokens):
    run = pipeline(data["speech"], layout={"parts": parts})
    assert run.batch_at(0)["input_ids"].max() < run.layout.vocab_size == tokens


def test_one_sources_codes_may_not_be_anothers_text(data):
    with pytest.raises(jaxdata.ConfigError, match="ordinary tokens"):
        mixture((data["audio"], {"parts": [{"codes": "codes"}]}), (data["text"], "text"))


def test_tasks_share_a_batch_and_each_has_its_own_prompt_and_decoding(data):
    continuation = {"parts": [{"tokens": "<start>"}, CODES, {"tokens": "<stop>"}]}
    sources = [(data["text"], "text"), (data["speech"], TTS), (data["speech"], ASR), (data["audio"], continuation)]
    run = mixture(*sources, (data["chat"], "text"), source_ids=True)
    assert list(run.description.arrays) == ["input_ids", "labels", "segment_ids", "positions", "source_ids"]
    rows, seen = {row["id"]: row for row in ROWS}, set()
    for segment, found in unpack(run):
        text = list(rows[segment.id]["text"].encode()) if segment.id in rows else []
        audio = (rows[segment.id]["codes"] + FIRST_CODE + 8 * np.arange(4)).ravel().tolist() if text else []
        prompt, learnt = [
            ([97], [98, 99, EOS]),
            ([*text, START], [*audio, STOP]),
            ([*audio, START], [*text, STOP]),
            ([START], [*audio, STOP]),
            ([5, 6], [7, 8, EOS]),
        ][segment.source]
        assert found["input_ids"].tolist() == prompt + learnt
        assert found["labels"].tolist() == [-100] * len(prompt) + learnt
        assert (found["source_ids"] == segment.source).all()
        seen.add(segment.source)

        layout = run.layouts[segment.source]
        if segment.source in (1, 2, 3):
            example = rows[segment.id]
            assert layout.prompt(example)["input_ids"].tolist() == prompt
            wanted = example["text" if segment.source == 2 else "codes"]
            np.testing.assert_array_equal(layout.decode([*learnt, 0, 0]), wanted)
    batch = run.batch_at(0)
    assert seen == {0, 1, 2, 3, 4} and ((batch["source_ids"] == -1) == (batch["segment_ids"] == 0)).all()
    assert run.layouts[0].prompt("ab")["input_ids"].tolist() == [97, 98]
    assert run.layouts[4].prompt(jaxdata.open(data["chat"])[0])["input_ids"].tolist() == [5, 6]


@pytest.mark.parametrize("joined", [False, True])
def test_plain_text_joins_a_layout_with_code_channels(data, joined):
    arrays = {"x": "tokens+codes", "y": "token_labels+code_labels"} if joined else {"t": "tokens", "x": "codes"}
    delayed = {"parts": [TEXT, {"codes": "codes", "pattern": "delayed"}], "labels": "shifted", "audio_pad": 8}
    run = mixture((data["text"], "text"), (data["speech"], delayed | {"arrays": arrays}))
    for segment, found in unpack(run):
        if segment.source and not joined:
            assert (found["targets"] == -100).all()
        elif joined and not segment.source:
            assert found["x"].tolist() == [[token, 8, 8, 8, 8] for token in b"abc"]
            assert found["y"].tolist() == [[token, *[-100] * 4] for token in (98, 99, EOS)]
        elif not segment.source:
            assert found["t"].tolist() == [97, 98, 99] and found["targets"].tolist() == [98, 99, EOS]
            assert found["x"].tolist() == [[8] * 4] * 3


def test_layouts_that_shift_differently_do_not_mix(data):
    with pytest.raises(jaxdata.ConfigError, match="some have shifted labels"):
        mixture((data["speech"], TTS), (data["speech"], ASR | {"labels": "shifted"}))


def test_a_prompt_tokenises_a_string_and_leaves_it_text(data):
    layout = pipeline(data["speech"], layout=TTS).layout
    for given in ("a<stop>", {"text": "a<stop>"}):
        assert layout.prompt(given)["input_ids"].tolist() == [*b"a<stop>", START]


def test_the_allowed_tokens_are_each_positions_codebook_and_the_stop(data):
    def allowed(layout, position):
        return np.flatnonzero(pipeline(data["speech"], layout=layout).layout.allowed(position)).tolist()

    assert allowed(TTS, 0) == list(range(FIRST_CODE, FIRST_CODE + 8))
    assert allowed(TTS, 7) == list(range(FIRST_CODE + 24, FIRST_CODE + 32))
    assert allowed(TTS, 8) == [STOP, *range(FIRST_CODE, FIRST_CODE + 8)]
    assert allowed(ASR, 3) == list(range(FIRST_CODE))


def test_delayed_codes_are_allowed_from_their_delay_on(data):
    layout = pipeline(data["speech"], layout={"name": "parler", "first_codebooks": 3}).layout
    example = jaxdata.open(data["speech"])[0]
    generated = layout(example)["decoder_input_ids"][len(layout.prompt(example)["decoder_input_ids"]) :]
    for position, frame in enumerate(generated):
        assert layout.allowed(position)[np.arange(3), frame].all()
    assert [np.flatnonzero(each).tolist() for each in layout.allowed(1)] == [list(range(9)), list(range(8)), [9]]
    np.testing.assert_array_equal(layout.decode(generated), example["codes"][:, :3])
