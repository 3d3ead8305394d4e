"""Tokens and chats are those that a model's users get from transformers, also for the templates of real models."""

import datetime
import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import jaxdata
from jaxdata.store.format.tokenizer import load_tokenizer, same_vocabulary
from tests.converters.sources import column, convert, ledger, train_tokenizer

transformers = pytest.importorskip("transformers")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "The next tide.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}},
        },
    }
]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
PLAIN = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["QA", "RA", "QB", "RB"], strict=True)
]
CALLING = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "QC", "name": "tide", "tool_call_id": CALL["id"]},
    PLAIN[3],
]
MARKERS = r"""<[|\uff5c][^<>\s'"]*>|<[^<>\s'"]*[|\uff5c]>|\[/?[A-Z_]+\]|<(?:end|start)_of_\w+>|</assistant>"""
TAKE_PARTS = ("idefics", "smolvlm", "llava")


def shipped_templates():
    """Those of transformers' processors, and from TRL the first version of each model's."""
    from transformers.models.llama4.processing_llama4 import chat_template as llama4
    from transformers.models.qwen2_audio.processing_qwen2_audio import Qwen2AudioProcessor
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    found = {"llama4": llama4, "qwen2_audio": Qwen2AudioProcessor.default_chat_template.fget(None)}
    found["smolvlm_processor"] = DEFAULT_CHAT_TEMPLATE
    trl = importlib.util.find_spec("trl")
    for path in sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja")) if trl else ():
        if not re.search(r"_v\d+|(?<!^qwen3)(?<!^gemma4)(?<!^glm4moe)_training", path.stem):
            found[path.stem] = path.read_text()
    return found


class Frozen(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


def test_the_templates_of_real_models_give_their_ids_and_their_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Frozen)
    templates, with_tools = shipped_templates(), 0
    for name, template in templates.items():
        specials = ["<s>", "</s>", *sorted(set(re.findall(MARKERS, template)))]
        backend = train_tokenizer(tmp_path / name, specials=specials)
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        theirs.chat_template = template
        theirs.save_pretrained(tmp_path / name)
        rows = [{"messages": PLAIN, "tools": None}, {"messages": CALLING, "tools": TOOLS}]
        field = {"kind": "chat", "from": "messages", "tools": "tools", "tokenizer": tmp_path / name}
        report = convert(rows, tmp_path / name / "out", {"text": field}, max_rejected=0.5)
        assert {each["reason"] for each in ledger(report)} <= {"content_dropped", "template_error"}
        for row, example in zip(rows, jaxdata.open(report.output), strict=False):
            check_chat(name, theirs, row, example["text"].tolist(), example["text_loss"])
        with_tools += report.written == 2
    assert with_tools > len(templates) // 3


def check_chat(name, theirs, row, ids, loss):
    def applied(messages, **keys):
        if name.startswith(TAKE_PARTS):
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return theirs.apply_chat_template(messages, tools=row["tools"], return_dict=True, **keys)

    has_blocks = bool(re.search(r"generation\s*-?%}", theirs.chat_template))
    wanted = applied(row["messages"], return_assistant_tokens_mask=has_blocks)
    if name.startswith("glm") and not has_blocks:  # the next role's token is the stop, which the last reply lacks
        wanted["input_ids"].append(theirs.convert_tokens_to_ids("<|user|>"))
    assert ids == wanted["input_ids"], name
    if has_blocks:
        assert loss.tolist() == list(map(bool, wanted["assistant_masks"])), name
        return
    learned = theirs.decode(np.array(ids)[loss])
    assert re.findall("[QR][ABC]|Oban", learned) == ["Oban" if row["tools"] else "RA", "RB"], name
    stretches = np.split(np.array(ids), np.flatnonzero(np.diff(loss)) + 1)[1::2]
    assert all(theirs.decode(each).strip().endswith(tuple(theirs.get_added_vocab())) for each in stretches), name
    prompt = theirs.decode(applied(row["messages"][:1], add_generation_prompt=True)["input_ids"])
    if theirs.decode(ids).startswith(prompt):
        assert theirs.decode(ids[: loss.argmax()]).rstrip() == prompt.rstrip(), name


def ids_and_theirs(folder, texts, **keys):
    report = convert(
        [{"text": each} for each in texts], folder / "out", {"text": {"kind": "text", "tokenizer": folder, **keys}}
    )
    return column(report, "text"), transformers.AutoTokenizer.from_pretrained(folder)(
        texts, add_special_tokens=False
    ).input_ids


def test_tokens_that_only_the_settings_list_are_tokens(tmp_path):
    size = train_tokenizer(tmp_path).get_vocab_size()
    before = load_tokenizer(tmp_path).tokenizer
    added = {size + 1: {"content": "<|turn|>", "special": True, "rstrip": True}, size: {"content": "[laugh]"}}
    settings = {"added_tokens_decoder": added, "pad_token": "<pad>", "additional_special_tokens": ["<x>"]}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    ours, theirs = ids_and_theirs(
        tmp_path, ["one<|turn|> two [laugh]<x><pad>"], allow_special=["<|turn|>", "<x>", "<pad>"]
    )
    assert ours == theirs and set(range(size, size + 4)) <= set(ours[0])
    assert same_vocabulary(before, load_tokenizer(tmp_path).tokenizer)
    before.add_tokens(["<other>"])
    assert not same_vocabulary(before, load_tokenizer(tmp_path).tokenizer)


@pytest.mark.parametrize(
    "settings", [{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, {"legacy": False}, {"legacy": True}]
)
def test_spaces_are_treated_as_the_models_class_treats_them(tmp_path, settings):
    pieces = ["<pad>", "</s>", "<unk>", "<s>", "▁", "a", "b", "▁a", "▁b"]
    if "extra_ids" in settings:
        old = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 2))
        old.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    else:
        old = tokenizers.Tokenizer(
            tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
        )
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        old.normalizer = tokenizers.normalizers.Sequence(steps)
    old.add_special_tokens(pieces[:4])
    old.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings))
    texts = ["a b ", " a", "a  b", "a<s>b", "a<s> b"]
    ours, theirs = ids_and_theirs(tmp_path, texts, allow_special=["<s>"])
    assert ours == theirs != [old.encode(each).ids for each in texts]


def test_a_row_with_tools_takes_the_template_that_is_saved_for_them(tmp_path):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=train_tokenizer(tmp_path), eos_token="</s>")
    theirs.chat_template = {"default": turns, "tool_use": "{{ tools | tojson }}" + turns}
    theirs.save_pretrained(tmp_path)
    rows = [{"messages": PLAIN, "tools": tools} for tools in (None, TOOLS)]
    report = convert(rows, tmp_path / "out", {}, tokenizer=tmp_path)
    assert column(report, "text") == [
        theirs.apply_chat_template(PLAIN, row["tools"], return_dict=False) for row in rows
    ]
