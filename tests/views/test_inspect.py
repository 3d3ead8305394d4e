import html.parser
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
import jaxdata
from jaxdata import views
from jaxdata.audio.wav import wav_bytes
from jaxdata.views import codebooks, columns
from tests import fixtures

FIELDS = {
    "text": {"kind": "tokens"},
    "ref_codes": {"kind": "codes", "width": 8, "size": 1024, "optional": True},
    "codes": {"kind": "codes", "width": 8, "size": 1024, "frame_rate": 12.5},
    "latents": {"kind": "latents", "width": 3},
    "score": {"kind": "number", "optional": True},
    "mood": {"kind": "category", "optional": True},
}
MARKUP = '</td><script>alert("x")</script><img src=x onerror=alert(1)>'


def speech_rows():
    rng, rows = np.random.default_rng(1), fixtures.clips(120, speakers=6)
    for i, row in enumerate(rows):
        row["split"] = "val" if row["group"].endswith("5") else "train"
        row["ref_codes"] = None if i % 3 else row["codes"][:2]
        row["latents"] = rng.normal(2, 3, (4, 3)).astype(np.float32)
        row["score"], row["mood"] = None if i % 4 == 0 else rng.normal(), ["sad", "glad", None][i % 3]
    return rows


ROWS = speech_rows()
REFERENCE_ONLY = ROWS[0] | {"id": "voice", "split": None, "group": None, "codes": np.zeros((500, 8), int)}


@pytest.fixture(scope="module", params=["array_record", "tensorstore"])
def speech(request, tmp_path_factory):
    return fixtures.write(tmp_path_factory.mktemp("speech"), [REFERENCE_ONLY, *ROWS], FIELDS, request.param, 50)


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """Markup and terminal escapes wherever a user's text can be."""
    folder = tmp_path_factory.mktemp("markup")
    rows = [{"id": f"ok-{i}", "text": f"hé {i}\x1b[2J", MARKUP: MARKUP, "codes": [[i, 1]] * 3} for i in range(9)]
    rows += [rows[0] | {"id": f"{MARKUP}\x1b[2J{i}", "codes": [[99, 1]] * 3} for i in range(5)]
    rows += [rows[0] | {"id": "silent", "text": None}]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row | {"split": MARKUP}) + "\n" for row in rows))
    fields = {
        "text": {"kind": "text", "tokenizer": "bytes"},
        "codes": {"kind": "codes", "codebooks": 2, "codebook_size": 16},
        MARKUP: {"kind": "category"},
    }
    config = {"source": str(folder / "rows.jsonl"), "id": "id", "split": "split", "fields": fields, "max_rejected": 1}
    return converters.convert(config | {"output": str(folder / "data")}).output


def assert_describes(found, values):
    expected = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max, "median": np.median, "sum": np.sum}
    assert {key: found[key] for key in expected} == pytest.approx({key: f(values) for key, f in expected.items()})
    assert found["quartiles"] == pytest.approx({f"q{q}": np.percentile(values, q) for q in (25, 50, 75)})
    assert sum(found["histogram"]["counts"]) == found["count"] == len(values)


@pytest.mark.parametrize("split", [None, "val"])
def test_statistics_equal_numpys_and_have_kanis_keys(speech, command, split):
    found = json.loads(command("inspect", speech, "--json", *(["--split", split] if split else [])).stdout)
    rows = [row for row in ROWS if split in (None, row["split"])]
    frames = np.array([len(row["codes"]) for row in rows])
    assert found == views.inspect(speech, split)
    assert (found["total_samples"], found["reference_only"]) == (len(rows), 1)
    assert found["hours"] == pytest.approx(frames.sum() / 12.5 / 3600)
    assert_describes(found["encoded_length"], frames)
    assert_describes(found["duration_seconds"], frames / 12.5)
    assert_describes(found["fields"]["score"]["value"], [row["score"] for row in rows if row["score"] is not None])
    assert_describes(
        found["fields"]["ref_codes"]["length"],
        [len(row["codes"][:2]) for row in ROWS[::3] if split in (None, row["split"])],
    )
    moods = [row["mood"] for row in rows]
    assert found["fields"]["mood"]["classes"] == {mood: moods.count(mood) for mood in ("glad", "sad")}
    assert found["fields"]["mood"]["nulls"] == moods.count(None)
    assert {name: (each["examples"], each["groups"]) for name, each in found["splits"].items()} == {
        "train": (100, 5),
        "val": (20, 1),
    }


def test_codebook_usage_and_latent_statistics_equal_the_sources(speech):
    fields = views.inspect(speech)["fields"]
    codes = np.concatenate([row["codes"] for row in ROWS])
    assert fields["codes"]["usage"]["exact"]
    for column, found in zip(codes.T, fields["codes"]["usage"]["codebooks"], strict=True):
        shares = np.bincount(column) / len(column)
        perplexity = 2 ** -sum(share * np.log2(share) for share in shares if share)
        expected = {"used": len(set(column)), "top_code": shares.argmax(), "top_share": shares.max()}
        assert found == pytest.approx(expected | {"perplexity": perplexity})
    latents = np.concatenate([row["latents"] for row in ROWS if row["split"] == "train"], dtype=np.float64)
    np.testing.assert_allclose(fields["latents"]["statistics"]["mean"], latents.mean(axis=0))
    np.testing.assert_allclose(fields["latents"]["statistics"]["std"], latents.std(axis=0))


def test_a_large_dataset_is_sampled_and_says_so(speech, monkeypatch, command):
    whole = views.inspect(speech)["fields"]
    monkeypatch.setattr(codebooks, "SAMPLE_BYTES", 10_000)
    monkeypatch.setattr(columns, "_MAX_DISTINCT", 60)
    monkeypatch.setattr("jaxdata.store.reading.snapshot._RECORDS_AT_ONCE", 32)
    fields = views.inspect(speech)["fields"]
    assert not fields["codes"]["usage"]["exact"] and 10 < fields["codes"]["usage"]["examples"] < 40
    assert fields["text"]["length"] == whole["text"]["length"]
    score, keys = fields["score"]["value"], ("count", "mean", "std", "min", "max")
    assert not score["exact"] and score["median"] == pytest.approx(whole["score"]["value"]["median"], abs=0.5)
    assert [score[key] for key in keys] == pytest.approx([whole["score"]["value"][key] for key in keys])
    assert "a sample of" in command("inspect", speech).stdout


def test_a_very_large_dataset_is_described_from_some_of_its_pages(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_PAGE_SIZE", "10")
    rows = [row | {"mood": "ab"[i >= 100]} for i, row in enumerate(fixtures.clips(400))]
    specs = {"codes": fixtures.SPEECH["codes"] | {"frame_rate": 25}, "mood": {"kind": "category"}}
    whole = views.inspect(path := fixtures.write(tmp_path, rows, specs))
    monkeypatch.setattr(columns, "_MOST_READ", 80)
    found = views.inspect(path)
    assert (found["examples_read"], found["total_samples"], found["hours"]) == (80, 400, whole["hours"])
    assert found["fields"]["mood"]["classes"] == {"a": 100, "b": 300}
    lengths = found["fields"]["codes"]["length"]
    assert not lengths["exact"] and lengths["count"] == 400
    assert lengths["sum"] == pytest.approx(whole["fields"]["codes"]["length"]["sum"], rel=0.2)


@given(st.lists(st.integers(-(2**40), 2**40), min_size=1) | st.lists(st.floats(-1e9, 1e9), min_size=1))
def test_any_values_are_described_as_numpy_does(values):
    found = columns._described(*np.unique(values, return_counts=True))
    assert list(found["quartiles"].values()) == pytest.approx(np.percentile(values, [25, 50, 75]), abs=1e-5)
    assert (found["mean"], found["std"]) == pytest.approx((np.mean(values), np.std(values)), abs=1e-3)
    assert sum(found["histogram"]["counts"]) == len(values)


def test_without_a_frame_rate_hours_come_from_a_duration_field(tmp_path):
    rows = [row | {"duration": 900.0} for row in fixtures.clips(8)]
    found = views.inspect(fixtures.write(tmp_path / "timed", rows, fixtures.SPEECH | {"duration": {"kind": "number"}}))
    assert found["hours"] == found["splits"]["train"]["hours"] == 2
    assert views.inspect(fixtures.write(tmp_path / "untimed", rows))["hours"] is None


def test_hours_count_every_turn_once_and_no_reference(tmp_path):
    codes = {"kind": "codes", "width": 1, "size": 4, "frame_rate": 1}
    fields = {name: codes | {"optional": name != "codes"} for name in ("codes", "codes_2", "ref_codes")}
    fields["same_speech"] = codes | {"frame_rate": 2}
    row = {"codes": [0] * 900, "codes_2": [0] * 2700, "ref_codes": [0] * 50, "same_speech": [0] * 1800}
    rows = [row | {"id": "a"}, row | {"id": "b", "codes_2": None, "split": "val"}]
    found = views.inspect(fixtures.write(tmp_path, rows, fields))
    assert [found["hours"], found["splits"]["train"]["hours"], found["splits"]["val"]["hours"]] == [1.25, 1, 0.25]
    assert (found["duration_seconds"]["min"], found["duration_seconds"]["max"]) == (900, 3600)


def test_stored_audio_and_loss_masks_are_shown(tmp_path, command):
    rows = [{"id": "a", "audio": wav_bytes(np.zeros(4000), 8000), "text": [5, 6], "mask": [0, 1]}]
    fields = {"audio": {"kind": "audio", "sample_rate": 16000}, "text": {"kind": "tokens", "loss_mask": "mask"}}
    path = converters.convert({"source": rows, "output": tmp_path, "id": "id", "fields": fields}).output
    assert views.inspect(path)["duration_seconds"]["sum"] == 0.5
    shown = views.example(path, "a")["fields"]
    assert (len(shown["audio"]), shown["text"], shown["text_loss"]) == (8000, [5, 6], [False, True])
    assert "16,000 Hz" in (output := command("inspect", path).output) and "with a loss mask" in output


def test_one_example_is_shown_by_its_id(speech, marked_up, command):
    found, row = json.loads(command("inspect", speech, "--id", "clip-110", "--json").stdout), ROWS[110]
    assert (found["split"], found["group"]) == ("val", row["group"])
    assert found["fields"] == {name: np.asarray(row[name]).tolist() for name in FIELDS}
    assert views.example(marked_up, "ok-3")["decoded"] == {"text": "hé 3\x1b[2J"}
    assert r"hé 3\x1b[2J" in command("inspect", marked_up, "--id", "ok-3").stdout
    with pytest.raises(jaxdata.Error, match="no example with the id 'clip-110' in split 'train'"):
        views.example(speech, "clip-110", "train")


def test_rejections_come_by_reason_with_examples(marked_up, command):
    found = views.inspect(marked_up)
    assert found["rejected"] == 6
    assert [(each["count"], len(each["examples"])) for each in found["rejections"].values()] == [(5, 3), (1, 1)]
    text = command("inspect", marked_up).stdout
    assert all(words in text for words in (*found["rejections"], "silent", "rows.jsonl, line 15", r"\x1b[2J0"))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_is_self_contained_and_users_text_stays_text(marked_up, speech, command, tmp_path):
    assert command("inspect", marked_up, "--html", tmp_path / "page.html").exit_code == 0
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert page.texts.count(MARKUP) == 3  # a field, a split and a class
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert Page(views.html(views.inspect(speech))).tags.count("svg") == 11


def test_a_mistake_gives_one_message(speech, command, tmp_path):
    for arguments, words in [
        ([tmp_path], "is no dataset"),
        ([speech, "--split", "tran"], "Did you mean 'train'?"),
        ([speech, "--id", "nobody"], "no example with the id 'nobody'"),
        ([speech, "--html", tmp_path / "no/page.html"], "Cannot write"),
    ]:
        result = command("inspect", *arguments)
        assert result.exit_code == 1 and words in result.stderr
