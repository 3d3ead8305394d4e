"""Batches of prompts, against the training batches that they begin and against transformers' chat template."""

import json

import numpy as np
import pytest

import converters
import jaxdata
from tests.fixtures import SPEECH, clips, write

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = SPEECH | {"score": {"kind": "number"}}
ROWS = [
    row | {"score": n, "split": "test" if n % 6 == 5 else "train"}
    for n, row in enumerate(clips(42, speakers=3, frames=(4, 20)))
]
BY_ID = {row["id"]: row for row in ROWS}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("prompts"), ROWS, FIELDS, groups_cross_splits=True)


def run(path, transform=None, **keys):
    config = {"sources": [path], "layout": "higgs_v3", "batch": {"rows": 6, "length": 128}}
    return jaxdata.Pipeline.from_config(config | keys, transform=transform)


def rows_of(batches):
    """Each row that holds a prompt, without its padding."""
    for batch in batches:
        for row, mask in enumerate(batch.get("decoder_attention_mask", batch["attention_mask"])):
            assert mask.tolist() == sorted(mask) and mask.any() == (batch["id"][row] is not None)
            assert batch["positions"][row][mask].tolist() == list(range(mask.sum()))
            if mask.any():
                is_sequence = {name: np.shape(each[row])[:1] == mask.shape for name, each in batch.items()}
                yield {name: each[row][mask] if is_sequence[name] else each[row] for name, each in batch.items()}


@pytest.mark.parametrize(
    "keys",
    [
        {"reference": "same_group"},
        {"layout": {"name": "csm", "values": "score"}, "context": {"by": "group", "turns": 2}},
        {"layout": "parler", "batch": {"rows": 6, "length": 128, "side_lengths": {"prompt": 40}}},
        {"transform": lambda example, rng: example | {"text": rng.permutation(example["text"])}},
    ],
    ids=lambda keys: str(keys.get("layout", next(iter(keys))))[:14],
)
def test_a_prompt_is_how_its_training_example_begins(path, keys):
    padded = run(path, **keys | {"batch": keys.get("batch", {"length": 128}) | {"rows": 35, "mode": "pad"}})
    trained, ids = padded.batch_at(0), [id for [id] in padded.explain(0)]
    prompts = list(rows_of(run(path, **keys).prompts()))
    assert sorted(each["id"] for each in prompts) == sorted(ids)
    for prompt in prompts:
        assert "labels" not in prompt
        for name in prompt.keys() - {"id", "attention_mask"}:
            expected = trained[name][ids.index(prompt["id"])]
            np.testing.assert_array_equal(prompt[name], expected[: len(prompt[name])] if expected.ndim else expected)


@pytest.mark.parametrize("shuffle", [True, {"block": 4}])
def test_they_repeat_keep_fields_and_resume_on_any_number_of_hosts(path, shuffle):
    pipeline = run(path, shuffle=shuffle, reference="same_group", dropout={"reference": 0.5}, epochs=2)
    iterator = iter(pipeline.prompts(repeats=2, keep=["score"]))
    next(iterator)
    state, rest = json.loads(json.dumps(iterator.get_state())), list(iterator)
    assert all(batch["id"][::2] == batch["id"][1::2] for batch in rest) and rest[-1]["id"].count(None) == 4
    assert [row["score"] for row in rows_of(rest)] == [BY_ID[row["id"]]["score"] for row in rows_of(rest)]
    assert len(list(rows_of(rest))) == 2 * 2 * 35 - 6
    for count in (2, 3):
        hosts = [iter(pipeline.prompts(2, ["score"], host_index=n, host_count=count)) for n in range(count)]
        for host in hosts:
            host.set_state(state)
        for whole, *shares in zip(rest, *hosts, strict=True):
            for name in whole:
                np.testing.assert_equal([row for share in shares for row in share[name]], list(whole[name]))


@pytest.mark.parametrize("reference", ["same_group", {"max_frames": 3}])
def test_prompts_without_audio_get_references_from_the_training_split(path, tmp_path, reference):
    texts = [{"id": f"new-{n}", "text": [n + 1] * 3, "group": row["group"]} for n, row in enumerate(ROWS)]
    pipeline = run(path, reference=reference)
    prompts = list(rows_of(pipeline.prompts(source=write(tmp_path, texts, {"text": SPEECH["text"]}))))
    assert sorted(each["id"] for each in prompts) == sorted(each["id"] for each in texts)
    voices, cut = set(), (lambda row: row) if reference == "same_group" else lambda row: {"codes": row["codes"][:3]}
    for prompt in prompts:
        text = texts[int(prompt["id"].removeprefix("new-"))]
        options = {id: pipeline.layout.prompt(text | {"reference": cut(row)}) for id, row in BY_ID.items()}
        [voice] = [id for id, each in options.items() if all(np.array_equal(each[k], prompt[k]) for k in each)]
        assert (BY_ID[voice]["group"], BY_ID[voice]["split"]) == (text["group"], "train")
        voices.add(voice)
    assert len(voices) > 12
    held_out = sorted(each["id"] for each in rows_of(pipeline.prompts(source={"split": "test"})))
    assert held_out == sorted(row["id"] for row in ROWS if row["split"] == "test")


def test_a_short_prompt_keeps_the_latest_turns_that_fit(path):
    pipeline = run(path, layout="csm", context={"by": "group", "turns": 3})
    whole, short = ({each["id"]: each for each in rows_of(pipeline.prompts(length=n))} for n in (128, 30))
    assert short.keys() == whole.keys()
    for id, prompt in short.items():
        ids = whole[id]["input_ids"]
        starts = [0, *np.flatnonzero(ids == 128003) + 1]  # that token ends a turn
        assert prompt["input_ids"].tolist() == ids[next(at for at in starts if len(ids) - at <= 30) :].tolist()


def test_an_encoders_attention_mask_stays_the_encoders(path):
    batch = next(iter(run(path, layout="dia").prompts()))
    for id, ids, mask in zip(batch["id"], batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask].tolist() == BY_ID[id]["text"].tolist()
    assert batch["decoder_attention_mask"].nonzero()[1].tolist() == [127] * 6


@pytest.mark.parametrize("replied", [False, True])
def test_a_chats_prompt_is_that_of_its_template(tmp_path, replied):
    import transformers

    questions = {str(n): [{"role": "user", "content": f"What is {n} + {n}?" + "?" * n}] for n in range(4)}
    reply = [{"role": "assistant", "content": "A number."}] * replied
    column = "messages" if replied else "prompt"
    rows = [{"id": id, column: chat + reply, "answer": f"{2 * int(id)} apples"} for id, chat in questions.items()]
    converters.convert({"source": iter(rows), "output": str(tmp_path / "d"), "id": "id", "tokenizer": TOKENIZER})
    if not replied:
        with pytest.raises(jaxdata.ConfigError, match="prompts"):
            next(iter(run(str(tmp_path / "d"), layout="text").host_batches()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    prompts = list(rows_of(run(str(tmp_path / "d"), layout="text").prompts(repeats=2, keep=["answer"], length=60)))
    assert sorted(prompt["id"] for prompt in prompts) == sorted([*questions] * 2)
    for prompt in prompts:
        expected = tokenizer.apply_chat_template(questions[prompt["id"]], add_generation_prompt=True)["input_ids"]
        assert prompt["inputs"].tolist() == expected and prompt["answer"] == f"{2 * int(prompt['id'])} apples"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeats": 4}, "divide the 6 rows"),
        ({"repeats": 1.5}, "found 1.5"),
        ({"length": -1}, "positions above 0"),
        ({"source": ["one", "two"]}, "expected a path"),
        ({"keep": ["scor"]}, "Did you mean 'score'"),
        ({"length": 2}, r"prompt of example 'clip-\d+' .* Raise `length`"),
        ({"source": {"path": "elsewhere", "layout": "text"}}, r"found \['layout'\]"),
    ],
)
def test_what_cannot_be_done_is_refused(path, keys, message):
    with pytest.raises(jaxdata.Error, match=message):
        list(run(path).prompts(**keys))
