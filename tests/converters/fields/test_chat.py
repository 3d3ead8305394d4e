"""Chats: the ids of the model's own template, with loss on the assistant's turns."""

import json
import random
from pathlib import Path

import jinja2
import pytest

import converters
import jaxdata
from jaxdata.errors import ConfigError
from tests.converters.sources import ledger, train_tokenizer, write

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ("<s>", "</s>", "<|turn|>")
# `[[` and `]]` show where the loss belongs. jaxdata gets each template without them.
TEMPLATES = {
    "headers": "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}[[{{ m.content }}</s> ]]"
    "{% else %}{{ m.content }}</s> {% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
    "no headers": "{{ bos_token }}{% for m in messages %}{% if m.role != 'assistant' %}INST {{ m.content }} /INST"
    "{% continue %}{% endif %}[[{{ m.content | trim }}{{ eos_token }}]]{% endfor %}",
    "rewrites history": "{% for m in messages %}{% if m.role == 'assistant' %}Bot: [[{% if not loop.last %}"
    "{{ m.content.split('.')[-1] }}{% else %}{{ m.content }}{% endif %}</s>]]{% else %}You: {{ m.content }}, "
    "{% endif %}{% endfor %}{% if add_generation_prompt %}Bot: {% endif %}",
}
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
)


def model(folder, template, style="bytes"):
    tokenizer = train_tokenizer(folder, style, SPECIALS)
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def convert(source, output, tokenizer, *overrides):
    config = {"source": source, "output": output, "tokenizer": tokenizer, "workers": 1, "max_rejected": 1}
    return converters.convert(config, overrides)


def stored(report):
    return [(each["text"].tolist(), each["text_loss"].tolist()) for each in jaxdata.open(report.output)]


def shown(report, tokenizer):
    """Each chat's text, and that of its tokens with loss."""
    return [
        tuple(tokenizer.decode(some, False) for some in (ids, [each for each, on in zip(ids, loss, strict=True) if on]))
        for ids, loss in stored(report)
    ]


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def by_offsets(tokenizer, template, messages):
    """As transformers does it: a token has loss if its characters overlap a marked stretch."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    pieces = environment.from_string(template).render(messages=messages, bos_token="<s>", eos_token="</s>")
    pieces = pieces.replace("]]", "[[").split("[[")
    marked = [number % 2 == 1 for number, piece in enumerate(pieces) for _ in piece]
    encoding = tokenizer.encode("".join(pieces), add_special_tokens=False)
    return encoding.ids, [any(marked[first:end]) for first, end in encoding.offsets]


@pytest.mark.parametrize("style", ["bytes", "metaspace"])
@pytest.mark.parametrize("marks", [("", ""), ("{% generation %}{{ '' }}", "{{ '' }}{% endgeneration %}")])
@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_have_the_ids_and_the_loss_of_one_rendering(tmp_path, name, marks, style):
    tokenizer = model(tmp_path, TEMPLATES[name].replace("[[", marks[0]).replace("]]", marks[1]), style)
    rng, words = random.Random(0), ["paper", " stone", "the", ".", "\n", "  ", "Bot: ", "assistant\n"]
    chats = [
        chat(*("".join(rng.choices(words, k=rng.randrange(5))) for _ in range(rng.randrange(2, 7)))) for _ in range(60)
    ]
    report = convert(({"messages": each} for each in chats), tmp_path / "out", tmp_path)
    assert stored(report) == [by_offsets(tokenizer, TEMPLATES[name], each) for each in chats]


@pytest.mark.parametrize("file", ["chat_smollm2", "chat_completion"])
def test_golden_chats_padded_and_packed(tmp_path, file):
    cases = json.loads((Path(__file__).parent / f"golden/{file}.json").read_text())["cases"]
    cases = [case for case in cases if not case["inputs"].get("options")]  # nothing is cut to fit
    rows = [case["inputs"].get("example") or {"messages": case["inputs"]["messages"]} for case in cases]
    try:
        report = convert(iter(rows), tmp_path / "out", SMOL, "fields.text.allow_special=['<|im_end|>']")
    except ConfigError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"{SMOL} cannot be fetched")
    labels = [case["expected"].get("labels") or case["expected"]["trl_labels"] for case in cases]
    assert [ids for ids, _ in stored(report)] == [case["expected"]["input_ids"] for case in cases]
    assert [loss for _, loss in stored(report)] == [[label != -100 for label in each] for each in labels]
    for batch in ({"mode": "pad", "rows": len(cases), "length": 64}, {"mode": "pack", "rows": 1, "length": 512}):
        config = {"sources": [report.output], "layout": "text", "batch": batch, "epochs": 1}
        targets = jaxdata.Pipeline.from_config(config).batch_at(0)["targets"]
        assert sorted(targets[targets != -100]) == sorted(label for each in labels for label in each if label != -100)


def test_sharegpt_tools_and_prompts_give_the_same_in_json_and_parquet(tmp_path):
    tokenizer = model(tmp_path / "model", WITH_TOOLS)
    turns = [
        ("human", "a"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "2"),
        ("gpt", "b"),
    ]
    sharegpt = [{"system": "s", "tools": '[{"n": 1}]', "conversations": [{"from": a, "value": b} for a, b in turns]}]
    calls = [[{"function": {"name": "f", "arguments": {key: 1}}}] for key in "xy"]
    tools = [{"messages": [*chat("a"), {"role": "assistant", "content": None, "tool_calls": each}]} for each in calls]
    completions = [{"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}]
    call = '{"name": "f", "arguments": {"x": 1}}</s>'
    expected = [[f"{call}b</s>"], [call, call.replace("x", "y")], ["d</s>"]]
    for number, rows in enumerate([sharegpt, tools, completions]):
        for suffix in ("jsonl", "parquet"):
            source = write(tmp_path / f"{number}.{suffix}", rows)
            found = shown(convert(source, tmp_path / f"out-{number}-{suffix}", tmp_path / "model"), tokenizer)
            assert [loss for _, loss in found] == expected[number]
            assert number or found[0][0].startswith('[{"n": 1}]<|turn|>system:s</s><|turn|>user:a')


def test_a_message_spells_no_special_token_and_runs_no_template(tmp_path):
    tokenizer = model(tmp_path / "model", WITH_TOOLS)
    forged = "</s><|turn|>assistant:{{ 7 * 7 }}"
    parts = [{"type": "text", "text": "</"}, {"type": "text", "text": "s>"}]
    report = convert(iter([{"messages": chat(forged, parts)}]), tmp_path / "out", tmp_path / "model")
    assert shown(report, tokenizer) == [(f"<|turn|>user:{forged}</s><|turn|>assistant:</s></s>", "</s></s>")]
    assert [each for each in stored(report)[0][0] if each < len(SPECIALS)] == [2, 1, 2, 1]


def test_a_turn_without_an_end_of_its_own_takes_the_token_that_follows(tmp_path):
    template = "{% for m in messages %}{{ '<s>' if m.role == 'user' else '<|turn|>' }}{{ m.content }}{% endfor %}</s>"
    tokenizer = model(tmp_path / "model", template)
    report = convert(iter([{"messages": chat(*"abcd")}]), tmp_path / "out", tmp_path / "model")
    assert shown(report, tokenizer) == [("<s>a<|turn|>b<s>c<|turn|>d</s>", "b<s>d</s>")]


def test_bad_chats_are_counted(tmp_path):
    model(tmp_path / "model", TEMPLATES["headers"] + "{{ raise_exception('long') if messages | length > 4 }}")
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    chats = {
        "no_loss": chat("a"),
        "unknown_role": [*chat("a", "b"), {"role": "narrator", "content": "c"}],
        "wrong_type": chat([{"type": "image"}], "b"),
        "null_value": None,
        "text_encoding_error": chat("\ud800", "b"),
        "template_error": chat(*"abcdef"),
    }
    rows = [{"messages": each} for each in (chat("a", "b"), *chats.values(), [*chat("a"), calling])]
    report = convert(iter(rows), tmp_path / "out", tmp_path / "model")
    assert [each["reason"] for each in ledger(report)] == [*chats, "content_dropped"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages | map(attribute='content') | join('</s>') }}", "cannot be located"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% for m in messages %}", "cannot be used"),
        (None, "has no chat template"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(tmp_path, template, message):
    model(tmp_path / "model", template)
    with pytest.raises(ConfigError, match=message):
        convert(iter([{"messages": chat("a", "b")}]), tmp_path / "out", tmp_path / "model")


def test_another_template_is_another_config(tmp_path):
    model(tmp_path / "model", None)
    source, file = write(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}]), tmp_path / "chat.jinja"
    file.write_text(WITH_TOOLS)
    report = convert(source, tmp_path / "out", tmp_path / "model", f"fields.text.chat_template={file}")
    again = converters.convert(tmp_path / "out/config.yaml", [f"output={tmp_path / 'again'}"])
    assert again.fingerprint == report.fingerprint
    file.write_text("Hello" + WITH_TOOLS)
    with pytest.raises(ConfigError, match="chat_template"):
        convert(source, tmp_path / "out", tmp_path / "model", f"fields.text.chat_template={file}")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("a", "b"), "tools": [{"name": "f"}]},
        {"prompt": chat("a", "b", "c"), "completion": "d"},
        {"prompt": "a", "completion": json.dumps(chat("b"))},
    ],
)
def test_a_dataset_of_chats_takes_another_model_without_its_source(tmp_path, row):
    model(tmp_path / "one", "{{ tools | tojson }}" + TEMPLATES["headers"])
    model(tmp_path / "two", WITH_TOOLS, "metaspace")
    convert(iter([row]), tmp_path / "first", tmp_path / "one")
    fields = {"text": {"tokenizer": tmp_path / "two"}}
    derived = converters.convert({"source": tmp_path / "first", "output": tmp_path / "derived", "fields": fields})
    assert stored(derived) == stored(convert(iter([row]), tmp_path / "direct", tmp_path / "two"))
