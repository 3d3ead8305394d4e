import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.conventions import HuggingFace, HuggingFacePadded, MaxText
from tests import fixtures, oracle

EOS = 0
UNSHIFTED = {"parts": [{"text": "text"}, {"tokens": EOS}]}
SHIFTED = UNSHIFTED | {"labels": "shifted"}
LAYOUTS = [{"name": "text", "eos": EOS}, UNSHIFTED, SHIFTED]

_rng = np.random.default_rng(0)
TEXTS = {str(i): _rng.integers(0, 9, length).tolist() for i, length in enumerate([1, 15, *_rng.integers(1, 12, 60)])}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    rows = [{"id": id, "text": tokens} for id, tokens in TEXTS.items()]
    return fixtures.write(tmp_path_factory.mktemp("text"), rows, {"text": {"kind": "tokens"}})


def pipeline_of(path, layout, mode="pack", length=16, **keys):
    batch = {"mode": mode, "rows": 4, "length": length}
    return jaxdata.Pipeline.from_config({"sources": [path], "layout": layout, "batch": batch} | keys)


def documents_by_step(pipeline):
    return [[[[*TEXTS[id], EOS] for id in row] for row in pipeline.explain(step)] for step in range(pipeline.num_steps)]


@pytest.mark.parametrize("mode", ["pack", "pad", "bucket"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hugging_face_batches_equal_those_of_its_own_collator(text, layout, mode):
    from transformers import DataCollatorWithFlattening

    collate, pipeline = DataCollatorWithFlattening("np", return_flash_attn_kwargs=True), pipeline_of(text, layout, mode)
    for batch, rows in zip(
        pipeline.host_batches().map(HuggingFace(pipeline)), documents_by_step(pipeline), strict=True
    ):
        expected = collate([{"input_ids": document} for row in rows for document in row], "np")
        assert batch.pop("use_cache") is False
        assert batch.keys() == expected.keys()
        for name, value in expected.items():
            assert type(batch[name]) is type(value)
            np.testing.assert_array_equal(batch[name], value, name, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padded_batches_have_a_row_for_each_document_and_name_its_source(text, tmp_path, layout):
    other = fixtures.write(tmp_path, [{"id": "other", "text": [7, 7, 7]}], {"text": {"kind": "tokens"}})
    pipeline = pipeline_of(text, layout, sources=[text, other], source_ids=True)
    for step, batch in enumerate(pipeline.host_batches().map(HuggingFacePadded(pipeline))):
        ids = [id for row in pipeline.explain(step) for id in row]
        assert len(batch["input_ids"]) == len(ids)
        for row, id in enumerate(ids):
            tokens = [*TEXTS.get(id, [7, 7, 7]), EOS]
            gap = batch["input_ids"].shape[1] - len(tokens)
            assert batch["input_ids"][row].tolist() == tokens + [0] * gap
            assert batch["labels"][row].tolist() == [-100, *tokens[1:]] + [-100] * gap
            assert batch["attention_mask"][row].tolist() == [1] * len(tokens) + [0] * gap
            assert batch["source_ids"][row].tolist() == [int(id == "other")] * len(tokens) + [-1] * gap


def test_a_stream_keeps_every_pair_of_input_and_target(text):
    pipeline = pipeline_of(text, LAYOUTS[0], "stream")
    for batch in pipeline.host_batches():
        flat, has_loss = HuggingFace(pipeline)(batch), batch["targets"] != -100
        kept = flat["labels"][:, 1:] != -100
        assert flat["input_ids"][:, :-1][kept].tolist() == batch["inputs"][has_loss].tolist()
        assert flat["labels"][:, 1:][kept].tolist() == batch["targets"][has_loss].tolist()


@pytest.mark.parametrize("mode", ["pack", "pad"])
def test_speech_tokens_keep_their_loss_mask_and_their_values(tmp_path, mode):
    rows = fixtures.clips(30, codebooks=1, frames=(1, 9))
    rows = {row["id"]: row | {"voice": [i, -i]} for i, row in enumerate(rows)}
    fields = {"codes": {"kind": "codes", "width": 1, "size": 1024}, "voice": {"kind": "vector", "width": 2}}
    path = fixtures.write(tmp_path, list(rows.values()), fixtures.SPEECH | fields)
    pipeline = pipeline_of(path, {"name": "llasa", "values": ["voice"]}, mode, length=48)
    for step, batch in enumerate(pipeline.host_batches().map(HuggingFace(pipeline))):
        own = [rows[id] for row in pipeline.explain(step) for id in row]
        for name in ("input_ids", "labels"):
            assert batch[name].tolist() == [[x for row in own for x in oracle.llasa(row["text"], row["codes"])[name]]]
        assert batch["voice"].tolist() == [row["voice"] for row in own]


def test_rows_of_padding_become_one_position_without_a_label(text):
    pipeline = pipeline_of(text, LAYOUTS[0], random_key=True)
    batch = HuggingFace(pipeline)(pipeline.blank_batches()[0])
    assert (batch["labels"].tolist(), batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([[-100]], [0, 1], 1)
    assert batch["random_key"].shape == (1, 2)


@pytest.mark.parametrize("mode", ["pack", "pad"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_maxtext_masks_come_from_lengths_though_0_is_a_token(text, layout, mode):
    pipeline = pipeline_of(text, layout, mode)
    for batch, rows in zip(pipeline.host_batches().map(MaxText(pipeline)), documents_by_step(pipeline), strict=True):
        expected = np.zeros((6, 4, 16), np.int32)
        for number, row in enumerate(rows):
            cells = []
            for segment, tokens in enumerate(row, 1):
                cells += [(tokens[i], i, segment, tokens[i + 1], i, segment) for i in range(len(tokens) - 1)]
                cells += [(EOS, len(tokens) - 1, segment, 0, len(tokens) - 1, 0)] * (layout is UNSHIFTED)
            expected[:, number, : len(cells)] = np.transpose(cells)
        names = [f"{side}{part}" for side in ("inputs", "targets") for part in ("", "_position", "_segmentation")]
        assert list(batch) == names
        np.testing.assert_array_equal(np.stack(list(batch.values())), expected, strict=True)


def test_the_state_passes_through_a_convention(text):
    pipeline = pipeline_of(text, LAYOUTS[0])
    first, second = (iter(pipeline.host_batches().map(MaxText(pipeline))) for _ in range(2))
    next(first)
    second.set_state(first.get_state())
    np.testing.assert_array_equal(next(second)["inputs"], pipeline.batch_at(1)["inputs"])


@pytest.mark.parametrize("convention", [HuggingFace, MaxText])
def test_a_layout_with_code_channels_is_refused(tmp_path, convention):
    pipeline = pipeline_of(fixtures.write(tmp_path, fixtures.clips(3)), "higgs_v3", length=99)
    with pytest.raises(
        jaxdata.ConfigError, match="one sequence of tokens and their labels, and this layout gives text_"
    ):
        convention(pipeline)


@pytest.mark.parametrize("convention", [HuggingFace, MaxText])
def test_a_layout_whose_ids_belong_to_several_tables_is_refused(tmp_path, convention):
    fields = fixtures.SPEECH | {"codes": {"kind": "codes", "width": 1, "size": 1024}}
    pipeline = pipeline_of(fixtures.write(tmp_path, fixtures.clips(3, codebooks=1), fields), "cosyvoice", length=99)
    with pytest.raises(jaxdata.ConfigError, match="this layout gives input_ids, input_table"):
        convention(pipeline)


@pytest.mark.parametrize("labels", ["shifted", "unshifted"])
def test_an_array_along_the_labels_stays_with_them(tmp_path, labels):
    rows = [{"text": tokens, "twice": [[2.0 * each, -1.0] for each in tokens]} for tokens in TEXTS.values()]
    fields = {"text": "tokens", "twice": {"kind": "array", "per": "text"}}
    converters.convert({"source": iter(rows), "output": str(tmp_path / "data"), "fields": fields})
    layout = {"parts": [{"tokens": 9}, {"text": "text"}], "labels": labels, "along": ["twice"]}
    pipeline = pipeline_of(str(tmp_path / "data"), layout)
    for convention in (HuggingFace, HuggingFacePadded, MaxText):
        batch = convention(pipeline)(pipeline.batch_at(0))
        targets = batch["targets"] if convention is MaxText else batch["labels"].clip(0)
        np.testing.assert_array_equal(batch["twice"][..., 0], 2 * targets)
        assert targets.any()
