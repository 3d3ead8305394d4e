"""Each model's own outputs, through `convert` and `Pipeline`, padded and packed."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import converters
import jaxdata
from tests.runs import pipeline, unpack

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
both_modes = pytest.mark.parametrize("mode", ["pad", "pack"])
TOKENS = {"kind": "tokens"}


def golden(name):
    return json.loads((Path(__file__).parents[1] / "golden" / f"{name}.json").read_text())


def codes(codebooks, size, **keys):
    return {"kind": "codes", "codebooks": codebooks, "codebook_size": size, "axes": "frames_first", **keys}


def convert(folder, rows, fields, **config):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "source": str(folder / "rows.jsonl"),
        "output": str(folder / "data"),
        "id": "id",
        "fields": fields,
        **config,
    }
    report = converters.convert(config)
    assert report.written == len(rows) or "max_rejected" in config
    return str(folder / "data")


def byte_tokenizer(path, first_id=0, specials=(), bos=None, merge=None):
    """The golden files' stand-in: a token per UTF-8 byte. `merge` is (two characters, their one id)."""
    vocabulary = {f"<0x{byte:02X}>": first_id + byte for byte in range(256)} | dict(specials)
    merges = []
    if merge:
        merges = [tuple(f"<0x{byte:02X}>" for byte in merge[0].encode())]
        vocabulary["".join(merges[0])] = merge[1]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(list(specials))
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, specials[bos])]
        )
    tokenizer.save(str(path))
    return str(path)


def by_id(path, mode, sides=(), **config):
    """Each example's arrays. Packing hides an unshifted first label, which is checked here and put back as an input."""
    run, found = pipeline(path, mode=mode, length=512, **config), {}
    for segment, arrays in unpack(run, sides):
        if mode == "pack" and "labels" in arrays and not run.layout.layout.shifted:
            assert (arrays["labels"][0] == -100).all() and "attention_mask" not in arrays
        found[segment.id] = arrays
    return found


def assert_arrays(found, expected, names, first=0):
    for name in names:
        skip = first if name == "labels" else 0
        np.testing.assert_array_equal(found[name][skip:], np.array(expected[name])[skip:], err_msg=name)


HIGGS_FIELDS = {
    "text": TOKENS | {"from": "text_ids"},
    "codes": codes(8, 1024),
    "ref_text": TOKENS | {"from": "ref_text_ids"},
    "ref_codes": codes(8, 1024, optional=True),
}
HIGGS_REFERENCE = {"codes": "ref_codes", "text": "ref_text"}


@both_modes
@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_higgs_v3(tmp_path, mode, store):
    file = golden("higgs_v3")
    path = convert(
        tmp_path, [{"id": case["name"], **case["inputs"]} for case in file["cases"]], HIGGS_FIELDS, store=store
    )
    found = by_id(path, mode, reference=HIGGS_REFERENCE)
    for case in file["cases"]:
        assert_arrays(found[case["name"]], case["expected"], ["text_ids", "audio_codes", "audio_mask", "labels"])


def test_higgs_v3_batch_and_errors(tmp_path):
    file = golden("higgs_v3")
    [case] = file["batches"]
    rows = [{"id": str(i), **file["cases"][i]["inputs"]} for i in case["case_indices"]]
    run = pipeline(
        convert(tmp_path, rows, HIGGS_FIELDS), mode="pad", rows=3, length=28, reference=HIGGS_REFERENCE, shuffle=False
    )
    batch = run.batch_at(0)
    assert_arrays(batch | {"valid": batch["segment_ids"] > 0}, case["expected"], case["expected"])
    for case in file["errors"]:

        def attempt(case=case):
            fields = {key: HIGGS_FIELDS[key] for key in ("text", "codes")}
            path = convert(tmp_path / case["name"], [{"id": "x", **case["inputs"]}], fields)
            return pipeline(path, length=case["inputs"]["max_positions"]).batch_at(0)

        if case["expected"]["error"]:
            with pytest.raises(jaxdata.Error):
                attempt()
        else:
            assert attempt()["segment_ids"][0].all()


def test_higgs_v3_prompts_for_inference(tmp_path):
    cases = golden("higgs_v3_sglang")["cases"]
    path = convert(tmp_path, [{"id": case["name"], **case["inputs"]} for case in cases], HIGGS_FIELDS)
    layout = pipeline(path, reference=HIGGS_REFERENCE).layout
    for case, example in zip(cases, jaxdata.open(path), strict=True):
        prompt, expected = layout.prompt(example | {"codes": None}), case["expected"]
        assert np.where(prompt["audio_mask"], -100, prompt["text_ids"]).tolist() == expected["prompt_ids"]
        assert prompt["audio_codes"][prompt["audio_mask"]].tolist() == (expected["delayed_ref"] or [])
        assert layout.decode(expected["delayed_codes"]).tolist() == case["inputs"]["codes"]


@both_modes
@pytest.mark.parametrize("case", golden("higgs_v3_windows")["cases"], ids=lambda case: case["name"])
def test_higgs_v3_windows(tmp_path, case, mode):
    given = case["inputs"]
    rows = [
        {"id": id, "text": [1] * (n - 11), "codes": [[0] * 8]}
        for id, n in zip(given["target_ids"], given["positions"], strict=True)
    ]
    path = convert(tmp_path, rows, {"text": TOKENS, "codes": codes(8, 1024)})
    shuffle = {"order": "id_hash", "window": given["update_examples"]}
    run = pipeline(path, mode=mode, rows=2, length=300, shuffle=shuffle, seed=given["seed"])
    expected = [given["target_ids"][i] for window in case["expected"]["windows"] for i in window]
    assert [id for step in range(run.num_steps) for row in run.explain(step) for id in row] == expected


@both_modes
def test_kani(tmp_path, mode):
    cases = golden("kani")["cases"]
    rows = [{"id": case["name"], "tag": case["inputs"]["language_tag"], **case["inputs"]["row"]} for case in cases]
    tokenizer = byte_tokenizer(tmp_path / "tokenizer.json", 100, {"<s>": 1}, bos="<s>")
    fields = {
        "text": {"kind": "text", "tokenizer": tokenizer, "language_from": "tag"},
        "codes": {"kind": "codes", "from": [f"nano_layer_{k}" for k in (1, 2, 3, 4)], "codebook_size": 4032},
        "speaker_emb": {"kind": "vector"},
        "encoded_len": {"kind": "number"},
    }
    found = by_id(convert(tmp_path, rows, fields), mode, layout="kani")
    for case in cases:
        names = ["input_ids", "labels", "speaker_emb", *["attention_mask"] * (mode == "pad")]
        assert_arrays(found[case["name"]], case["expected"], names, first=mode == "pack")
        assert found[case["name"]]["encoded_len"] == np.int32(case["expected"]["encoded_len"])


@pytest.mark.parametrize("case", golden("kani")["filters"][:2], ids=lambda case: case["name"])
def test_kani_duration_filter(tmp_path, case):
    rows = [{"id": str(n), "text": [1], "codes": [[0] * 4] * n} for n in case["inputs"]["encoded_len"]]
    path = convert(tmp_path, rows, {"text": TOKENS, "codes": codes(4, 4032, frame_rate=12.5)})
    found = by_id(path, "pad", layout="kani", filter={"duration": {"max": case["inputs"]["max_dur"]}})
    assert sorted(map(int, found)) == case["expected"]["kept_encoded_len"]


MOSS_KEYS = ["instruction", "tokens", "quality", "sound_event", "ambient_sound", "language", "text"]
MOSS_REQUEST = "".join(f"\n- {key.replace('_', ' ').title()}:\n{{{key}}}" for key in MOSS_KEYS) + "\n</user_inst>"


def moss_dataset(folder, file, cases):
    rows, width = [], cases[0]["inputs"]["n_vq"]
    for case in cases:
        record = case["inputs"]["record"]
        references = [*record.get("reference_audio_codes", [record.get("ref_audio_codes")]), None]
        rows.append(
            dict.fromkeys(MOSS_KEYS) | record | {"id": case["name"], "ref": references[0], "ref_2": references[1]}
        )
    folder.mkdir()
    merge = next(iter(cases[0]["inputs"].get("extra_tokens", {}).items()), None)
    tokenizer = byte_tokenizer(folder / "tokenizer.json", merge=merge)
    text = {"kind": "text", "tokenizer": tokenizer, "defaults": dict.fromkeys(MOSS_KEYS[:-1], "None")}
    fields = {
        "text": text | {"template": "user\n<user_inst>\n- Reference(s):\nNone" + MOSS_REQUEST},
        "text_after_reference": text | {"template": MOSS_REQUEST},
        "codes": codes(width, 1024, **{"from": "audio_codes"}),
        "ref": codes(width, 1024, optional=True),
        "ref_2": codes(width, 1024, optional=True),
    }
    return convert(folder, rows, fields)


@both_modes
@pytest.mark.parametrize(("preset", "name"), [("moss_local", "moss_local_v15"), ("moss_delay", "moss_delay")])
def test_moss(tmp_path, preset, name, mode):
    file = golden(name)
    for case in file["cases"]:
        path, expected = moss_dataset(tmp_path / case["name"], file, [case]), case["expected"]
        layout = {"name": preset, "more_references": ["ref_2"], "specials": file["params"]["specials"]}
        found = by_id(path, mode, layout=layout, reference={"codes": "ref"})[case["name"]]
        rows = np.array(expected["input_ids"])
        np.testing.assert_array_equal(found["input_ids"], rows[:-1])
        first, labels = expected["first_supervised"], expected["labels_from_first_supervised"]
        if preset == "moss_local" and case["name"] in ("two_references", "quirk_merge_across_pieces"):
            # Upstream miscounts the prompt here. The first label is frame 0, as in every other case.
            first = rows[:, 0].tolist().index(151656) - 1
            labels = np.where(rows == 1024, -100, rows)[first + 1 :]
        np.testing.assert_array_equal(found["labels"][first:], labels)
        assert (found["labels"][:first] == -100).all()


@pytest.mark.parametrize(("preset", "name"), [("moss_local", "moss_local_v15"), ("moss_delay", "moss_delay")])
def test_moss_batches_are_padded_on_the_right(tmp_path, preset, name):
    file = golden(name)
    [case] = file["batches"]
    expected = {key: np.array(value) for key, value in case["expected"].items()}
    path = moss_dataset(tmp_path / "moss", file, [file["cases"][i] for i in case["case_indices"]])
    shape = {"rows": 2, "length": expected["labels"].shape[1]}
    batch = pipeline(path, layout=preset, reference={"codes": "ref"}, mode="pad", shuffle=False, **shape).batch_at(0)
    for row, mask in enumerate(expected["attention_mask"]):
        used, start = batch["attention_mask"][row], mask.argmax()
        for key in ("input_ids", "labels"):
            np.testing.assert_array_equal(batch[key][row][used], expected[key][row][start : start + used.sum()])
        assert (batch["input_ids"][row][~used] == [151643] + [1024] * 12).all()


@both_modes
def test_orpheus(tmp_path, mode):
    cases = golden("orpheus")["cases"]
    fields = {
        "text": TOKENS | {"from": "text_ids"},
        "codes": {"kind": "codes", "from": "snac_levels", "codebooks": 7, "codebook_size": 4096},
    }
    found = by_id(
        convert(tmp_path, [{"id": case["name"], **case["inputs"]} for case in cases], fields), mode, layout="orpheus"
    )
    for case in cases:
        assert_arrays(found[case["name"]], case["expected"], ["input_ids", "labels"], first=mode == "pack")


ONE_CODEBOOK = {"kind": "codes", "codebooks": 1, "codebook_size": 65536}


@both_modes
def test_llasa(tmp_path, mode):
    cases = golden("llasa_row")["cases"]
    fields = {"text": TOKENS | {"from": "text_ids"}, "codes": ONE_CODEBOOK}
    path = convert(tmp_path, [{"id": case["name"], **case["inputs"]} for case in cases], fields)
    found = by_id(path, mode, layout="llasa")
    for case in cases:
        ids, labels, row = (
            found[case["name"]]["input_ids"].tolist(),
            found[case["name"]]["labels"].tolist(),
            case["expected"]["row"],
        )
        # Upstream cuts a long row. jaxdata keeps it whole, or refuses it.
        assert (
            (ids + [128009] * len(row))[: len(row)] == row
            if case["name"] != "truncated"
            else ids[: len(row) - 1] == row[:-1]
        )
        assert labels == [-100] * ids.index(128260) + ids[ids.index(128260) :]


@both_modes
def test_neutts(tmp_path, mode):
    file = golden("neutts")
    tokenizer = byte_tokenizer(
        tmp_path / "tokenizer.json", specials=file["params"]["specials"] | {"<|speech_0|>": 1000}
    )
    fields = {"text": {"kind": "text", "from": "phonemes", "tokenizer": tokenizer}, "codes": ONE_CODEBOOK}
    path = convert(tmp_path, [{"id": case["name"], **case["inputs"]} for case in file["cases"]], fields)
    found = by_id(path, mode, layout="neutts")
    for case in file["cases"]:
        used = sum(case["expected"]["attention_mask"])
        assert len(found[case["name"]]["input_ids"]) == used or case["name"].startswith("truncated")
        for name in ("input_ids", "labels"):
            assert found[case["name"]][name][:used].tolist() == case["expected"][name][:used]


def one_example(tmp_path, case, size, mode, layout):
    frames = case["inputs"]["codes"]
    path = convert(tmp_path, [{"id": "x", "codes": frames}], {"codes": codes(len(frames[0]), size)})
    return by_id(path, mode, layout=layout)["x"], np.array(frames)


@both_modes
@pytest.mark.parametrize("case", golden("musicgen")["cases"], ids=lambda case: case["name"])
def test_musicgen(tmp_path, case, mode):
    found, frames = one_example(
        tmp_path, case, 2048, mode, {"name": "musicgen", "audio_channels": case["inputs"]["audio_channels"]}
    )
    pattern = np.array(case["expected"]["pattern"])
    if case["name"] == "quirk_one_frame":
        pattern = np.where(np.eye(5, 4, -1), frames, 2048)
    np.testing.assert_array_equal(found["input_ids"], pattern)
    np.testing.assert_array_equal(
        found["labels"], np.where(pattern == 2048, -100, pattern)[[*range(1, len(pattern)), 0]]
    )


@both_modes
@pytest.mark.parametrize("case", golden("parler")["cases"], ids=lambda case: case["name"])
def test_parler(tmp_path, case, mode):
    (found, frames), expected = one_example(tmp_path, case, 1024, mode, "parler"), case["expected"]
    if case["name"].startswith("quirk"):
        for k, column in enumerate(found["labels"].T.tolist()):
            assert column == [-100] * k + frames[:, k].tolist() + [1024] + [-100] * (8 - k)
    else:
        np.testing.assert_array_equal(found["decoder_input_ids"], expected["decoder_input_ids"])
        np.testing.assert_array_equal(found["labels"], np.where(expected["loss_mask"], expected["labels"], -100))


@both_modes
@pytest.mark.parametrize("case", golden("dia")["cases"], ids=lambda case: case["name"])
def test_dia(tmp_path, case, mode):
    given, expected = case["inputs"], {key: np.array(value) for key, value in case["expected"].items()}
    rows = [
        {"id": str(i), "text": text, "codes": frames}
        for i, (text, frames) in enumerate(zip(given["text"], given["codes"], strict=True))
    ]
    fields = {"text": {"kind": "text", "tokenizer": "bytes", "tags": {"[S1]": 1, "[S2]": 2}}, "codes": codes(9, 1024)}
    found = by_id(convert(tmp_path, rows, fields), mode, {"input_ids": "encoder"}, layout="dia")
    for i in range(len(rows)):
        masks = dict.fromkeys(["decoder_input_ids", "labels"], "decoder_attention_mask") | {
            "input_ids": "attention_mask"
        }
        for name, mask in masks.items():
            np.testing.assert_array_equal(found[str(i)][name], expected[name][i][expected[mask][i] == 1])


@both_modes
@pytest.mark.parametrize("case", golden("csm")["cases"], ids=lambda case: case["name"])
def test_csm(tmp_path, case, mode):
    turns, row, fields = case["inputs"]["turns"], {"id": "x"}, {}
    for suffix, turn in zip(["", "_2", "_3"], [*turns, {}, {}], strict=False):
        row |= {f"text{suffix}": turn.get("text_ids"), f"codes{suffix}": turn.get("codes")}
        optional = {"optional": bool(suffix)}
        fields |= {
            f"text{suffix}": TOKENS | optional,
            f"codes{suffix}": codes(len(turns[0]["codes"][0]), 2048, **optional),
        }
    assert_arrays(by_id(convert(tmp_path, [row], fields), mode, layout="csm")["x"], case["expected"], case["expected"])


@both_modes
@pytest.mark.parametrize("case", golden("latent_stats")["cases"], ids=lambda case: case["name"])
def test_latent_statistics(tmp_path, case, mode):
    given, expected = case["inputs"], case["expected"]
    rows = [
        {"id": str(i), "latents": given["shard"][each["offset"] :][: each["num_frames"]]}
        for i, each in enumerate(given["segments"])
    ]
    path = convert(
        tmp_path, rows, {"latents": {"kind": "latents", "dim": 3, "axes": "frames_first", "dtype": given["dtype"]}}
    )
    layout = {"name": "latent", "text": None}
    statistics, found = pipeline(path, layout=layout).statistics, by_id(path, mode, layout=layout)
    np.testing.assert_allclose([statistics.mean, statistics.std], [expected["mean"], expected["std"]], rtol=1e-9)
    for i in range(len(rows)):
        np.testing.assert_array_equal(found[str(i)]["latents"], np.float32(expected["normalized"][i]), strict=True)
        np.testing.assert_array_equal(
            statistics.denormalize(found[str(i)]["latents"]), np.float32(expected["denormalized"][i])
        )


@pytest.mark.parametrize("case", golden("text_shards")["cases"], ids=lambda case: case["name"])
def test_text_stream(tmp_path, case):
    given = case["inputs"]
    rows = [{"id": str(i), "text": ids} for i, ids in enumerate(given["documents"])]
    path = convert(tmp_path, rows, {"text": TOKENS | {"vocab_size": given["vocab_size"]}})
    layout, length = {"name": "text", "eos": given["eos_id"] if given["insert_eos"] else None}, given["sequence_length"]
    batches = list(
        pipeline(
            path, layout=layout, mode="stream", rows=given["batch_size"], length=length, shuffle=False
        ).host_batches()
    )
    stream = [token for shard in case["expected"]["shards"] for token in shard["tokens"]]
    tail = stream[len(stream) - len(stream) % (length + 1) :]
    for name, last, pad in [("inputs", tail, 0), ("targets", tail[1:], -100)]:
        found = [row for batch in batches for row in batch[name][batch["segment_ids"][:, 0] > 0].tolist()]
        expected = [row for batch in case["expected"]["batches"] for row in batch[name]]
        assert found == expected + [(last + [pad] * length)[:length]] * bool(tail)
