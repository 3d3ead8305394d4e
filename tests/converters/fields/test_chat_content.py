"""Each role, part and flag of a message takes effect, or costs the row by name. Each reply ends with one stop token."""

import json

import pytest

from jaxdata.errors import ConfigError
from tests.converters.fields.test_chat import chat, convert, model, shown, stored
from tests.converters.sources import ledger, write

ASK = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}</s>{% endfor %}" + ASK
KNOWS_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|turn|>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>{% endfor %}" + ASK
)
ARGUMENTS = '{"port": "Oban"}'


def outcomes(tmp_path, template, rows, *overrides):
    """For each row, its text and what has loss, or the reason for its rejection."""
    tokenizer = model(tmp_path / "model", template)
    report = convert(iter(rows), tmp_path / "out", tmp_path / "model", "overwrite=true", *overrides)
    reasons = {int(each["id"].rpartition("/")[2]): each["reason"] for each in ledger(report)}
    texts = iter(shown(report, tokenizer))
    return [reasons.get(number) or next(texts) for number in range(len(rows))]


def losses(tmp_path, template, chats):
    found = outcomes(tmp_path, template, [{"messages": each} for each in [chat("q", "r"), *chats]])[1:]
    return [each if isinstance(each, str) else each[1] for each in found]


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def test_flags_take_the_loss_from_a_reply(tmp_path):
    off = [{"weight": 0}, {"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True}]
    flags = [*off, {"weight": 1}, {"weight": 0.5}, {"train_detail": [{"train": False}]}]
    chats = [[*chat("a"), reply("bad", **each), *chat("c", "d")] for each in flags]
    parts = [
        [{"type": "text", "text": "x", "train": each} for each in pair] for pair in ([False, False], [False, True])
    ]
    chats += [[*chat("a", each), *chat("c", "d")] for each in parts]
    chats.append([{"role": "user", "content": "a", "train": True}, reply("b")])
    refused = "bad_loss_flag"
    assert losses(tmp_path, PLAIN, chats) == [
        *["d</s>"] * 5,
        "bad</s>d</s>",
        refused,
        refused,
        "d</s>",
        refused,
        refused,
    ]


def test_rows_that_are_labelled_bad_are_asked_about(tmp_path):
    rows = [{"messages": chat("a", text), "label": text == "good"} for text in ("good", "bad")]
    with pytest.raises(ConfigError, match=r"fields\.text\.label=label"):
        outcomes(tmp_path, PLAIN, rows)
    assert outcomes(tmp_path, PLAIN, rows, "fields.text.label=label", "max_rejected=0")[1] == "labelled_bad"
    assert outcomes(tmp_path, PLAIN, rows, "fields.text.label=false")[1][1] == "bad</s>"


def test_parts_and_calls_reach_the_template_in_its_own_form(tmp_path):
    call = {"name": "tide", "arguments": ARGUMENTS}
    replies = [
        reply(None, tool_calls=[{"type": "function", "function": call}]),
        reply("", function_call=call),
        reply([{"type": "tool_call", "value": json.dumps({"name": "tide", "arguments": {"port": "Oban"}})}]),
    ]
    chats = [[*chat("a"), each] for each in replies]
    for template in (KNOWS_TOOLS, KNOWS_TOOLS.replace("arguments | tojson", "arguments")):
        assert losses(tmp_path, template, chats) == [f"tide{ARGUMENTS}</s>"] * 3
    thinking = chat(
        [{"type": "text", "value": "a"}], [{"type": "reasoning", "text": "moon "}, {"type": "text", "text": "six"}]
    )
    assert losses(tmp_path, KNOWS_TOOLS, [thinking]) == ["moon six</s>"]
    assert losses(tmp_path, PLAIN, [thinking, [*thinking, *chat("c", "d")]]) == ["content_dropped", "six</s>d</s>"]


def test_a_role_that_the_template_does_not_know_gets_its_usual_name(tmp_path):
    rows = [{"messages": [{"role": "developer", "content": "s"}, *chat("a", "b"), {"role": "ipython", "content": "2"}]}]
    wanted = "<|turn|>{}:s</s><|turn|>user:a</s><|turn|>assistant:b</s><|turn|>{}:2</s>"
    assert outcomes(tmp_path, KNOWS_TOOLS, rows) == [(wanted.format("system", "tool"), "b</s>")]
    assert outcomes(tmp_path, PLAIN, rows) == [(wanted.format("developer", "ipython"), "b</s>")]


def test_a_row_is_judged_by_whether_its_own_content_is_in_the_text(tmp_path):
    cuts = PLAIN.replace("m.content", "m.content.rpartition('</think>')[2] | trim")
    template = cuts.replace("in messages", "in messages if m.role != 'system'")
    thought = "<think>moon</think>six"
    rows = [
        {"messages": chat(" a\n", thought, "c", "d")},
        {"messages": chat("a", thought)},
        {"messages": [{"role": "system", "content": "a"}, *chat("a", "b")]},
        {"messages": chat("a", "b"), "tools": [{"name": "a"}]},
    ]
    first, *others = outcomes(tmp_path, template, rows)
    assert (first[1], others) == ("six</s>d</s>", ["content_dropped"] * 3)


@pytest.mark.parametrize(
    ("template", "text", "loss"),
    [
        ("{{ '<s>' if m.role == 'user' else '<|turn|>' }}{{ m.content }}", "<s>a<|turn|>b<s>c<|turn|>d<s>", "b<s>d<s>"),
        ("{{ m.role }}:{{ m.content }}.", "user:a.assistant:b.</s>user:c.assistant:d.</s>", "b.</s>d.</s>"),
        ("{{ m.content }}{{ eos_token }}", "a</s>b</s>c</s>d</s>", "b</s>d</s>"),
    ],
)
def test_each_reply_ends_with_one_stop_token(tmp_path, template, text, loss):
    by_index = "{% for i in range(messages | length) %}{% set m = messages[i] %}"
    for loop in ("{% for m in messages %}", by_index):
        assert outcomes(tmp_path, loop + template + "{% endfor %}", [{"messages": chat(*"abcd")}]) == [(text, loss)]


def test_an_end_token_that_a_reply_spells_does_not_come_twice(tmp_path):
    assert outcomes(tmp_path, None, [{"prompt": "a", "completion": "b</s>"}] * 12)[0] == ("<s>ab</s>", "b</s>")
    rows = [{"messages": chat("a", "b</s>")}] * 12
    with pytest.raises(ConfigError, match="allow_special"):
        outcomes(tmp_path, PLAIN, rows)
    assert outcomes(tmp_path, PLAIN, rows, "fields.text.allow_special=['</s>']")[0][1] == "b</s>"


def test_a_result_inside_the_assistants_turn_has_no_loss(tmp_path):
    template = KNOWS_TOOLS.replace(", 'tool']", "]").replace(
        "| tojson }}{% endfor %}", "| tojson }}<s>{{ messages[2].content }}{% endfor %}"
    )
    calling = [*chat("a"), reply("", tool_calls=[{"name": "f"}]), {"role": "tool", "content": "ebb"}, reply("b")]
    assert losses(tmp_path, template, [calling]) == ["f{}<s></s>b</s>"]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"system": "s", "prompt": chat("a"), "completion": [reply("b")]}, "system:s|user:a"),
        ({"system": "s", "prompt": "a", "completion": "b"}, "system:s|user:a"),
        ({"instruction": "a", "input": "", "output": "b"}, "user:a"),
        ({"instruction": "a", "input": "i", "output": "b", "history": [["x", "y"]]}, "user:x|assistant:y|user:a\ni"),
    ],
)
def test_the_columns_beside_a_prompt_are_in_the_chat(tmp_path, row, text):
    whole = "".join(f"<|turn|>{turn}</s>" for turn in [*text.split("|"), "assistant:b"])
    assert outcomes(tmp_path, PLAIN, [row]) == [(whole, "b</s>")]


def test_a_rows_own_options_reach_the_template_and_its_pictures_are_not_dropped(tmp_path):
    rows = [{"messages": chat("<image>", "b"), "images": ["a.png"], "chat_template_kwargs": {"mood": "glad"}}]
    with pytest.raises(ConfigError, match=r"fields\.images=null"):
        outcomes(tmp_path, PLAIN, rows)
    assert outcomes(tmp_path, "{{ mood }}" + PLAIN, rows, "fields.images=null")[0][0].startswith("glad<|turn|>")


def turns(*texts):
    return "".join(f"<|turn|>{text}</s>" for text in texts)


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"system_prompt": "s", "messages": chat("a", "b")}, ["system:s", "user:a"]),
        ({"system": "s", "messages": [{"role": "system", "content": "s"}, *chat("a", "b")]}, ["system:s", "user:a"]),
        ({"System": "s", "Prompt": "a", "Output": "b"}, ["system:s", "user:a"]),
        ({"instruction": "a", "context": "c", "response": "b"}, ["user:a\nc"]),
        ({"history": [["x", "y"]], "prompt": "a", "response": "b"}, ["user:x", "assistant:y", "user:a"]),
        ({"messages": chat("x", "y", "a"), "response": "b"}, ["user:x", "assistant:y", "user:a"]),
        ({"dialog": chat("a", "b")}, ["user:a"]),
        ({"messages": chat("a c", "b"), "context": "c"}, ["user:a c"]),
    ],
)
def test_the_columns_of_a_chat_reach_its_text_under_their_usual_names(tmp_path, row, texts):
    assert outcomes(tmp_path, PLAIN, [row]) == [(turns(*texts, "assistant:b"), "b</s>")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "input": "c", "completion": "b"}, "the chats would lack its text"),
        ({"prompt": "a", "completion": "b", "label": 0}, "may mark replies as bad"),
        ({"prompt": "a", "completion": "b", "label": "False"}, "may mark replies as bad"),
    ],
)
def test_a_column_that_may_belong_to_a_chat_is_asked_about(tmp_path, row, message):
    with pytest.raises(ConfigError, match=message):
        outcomes(tmp_path, PLAIN, [row])


def test_a_system_prompt_that_only_later_rows_have_is_not_lost(tmp_path):
    tokenizer = model(tmp_path / "model", PLAIN)
    write(tmp_path / "in/a.jsonl", [{"messages": chat("a", "b")}])
    convert(tmp_path / "in", tmp_path / "out", tmp_path / "model")
    late = write(tmp_path / "late.jsonl", [{"system": "s", "messages": chat("c", "d")}])
    appending = (late, tmp_path / "out", tmp_path / "model", "append=true", "fields.text={kind: chat, from: messages}")
    assert shown(convert(*appending), tokenizer)[1][0] == turns("user:c", "assistant:d")  # its first rows have it
    write(tmp_path / "in/a.jsonl", [{"messages": chat("a", "b")}] * 1000)
    late.rename(tmp_path / "in/b.jsonl")
    with pytest.raises(ConfigError, match=r"line 1 has 's' in the column system.*from=\[system, messages\]"):
        convert(tmp_path / "in", tmp_path / "all", tmp_path / "model")
    report = convert(tmp_path / "in", tmp_path / "all", tmp_path / "model", "fields.text.from=[system, messages]")
    assert tokenizer.decode(stored(report)[-1][0], False) == turns("system:s", "user:c", "assistant:d")


def test_messages_that_can_be_read_in_two_ways_cost_their_row(tmp_path):
    chats = [[*chat("a"), reply("b", mask=True)], str(chat("a", "b"))]
    assert losses(tmp_path, PLAIN, chats) == ["bad_loss_flag", "malformed"]
