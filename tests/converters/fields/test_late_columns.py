"""A column that changes what a row means is not passed over because the first rows lack it."""

import pytest

import converters
from jaxdata.errors import ConfigError
from tests.converters.fields.test_chat import chat, model
from tests.converters.fields.test_chat_content import PLAIN
from tests.converters.sources import write

TOKENS, CHAT = {"input_ids": [5, 6, 7]}, {"messages": chat("a", "b")}
CASES = {
    "labels": (TOKENS, {"labels": [-100, 6, 7]}, {"labels": 3}),
    "attention_mask": (TOKENS, {"attention_mask": [1, 1, 0]}, {"attention_mask": None}),
    "completion_mask": (TOKENS, {"completion_mask": [0, 1, 1]}, {"completion_mask": None}),
    "label": (CHAT, {"label": False}, {"label": True}),
    "kto_tag": (CHAT, {"kto_tag": 0}, {"kto_tag": 1}),
    "system": (CHAT, {"system": "Be brief."}, {"system": ""}),
    "split": ({"text": "a"}, {"split": "validation"}, {"split": "train"}),
}
"""For each column: a usual row, a value that would change it, and a value that would not."""


def convert(source, folder, row, **keys):
    if row is CHAT:
        model(folder / "model", PLAIN)
        keys["tokenizer"] = folder / "model"
    return converters.convert({"source": source, "output": folder / "out", "workers": 1} | keys)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("column", CASES)
def test_a_column_that_only_a_later_file_has_stops_the_conversion(tmp_path, column, suffix, append):
    row, changing, harmless = CASES[column]
    write(tmp_path / f"in/a.{suffix}", [row] * 1000)
    if append:
        convert(tmp_path / "in", tmp_path, row)
    write(tmp_path / f"in/b.{suffix}", [row | changing])
    with pytest.raises(ConfigError, match=rf"b\.{suffix}: (line 1|row 0) has .* in the column {column},|{column} may"):
        convert(tmp_path / "in", tmp_path, row)
    write(tmp_path / f"in/b.{suffix}", [row | harmless])
    assert convert(tmp_path / "in", tmp_path, row).splits == {"train": 1001}


def test_a_column_of_classes_marks_no_reply_as_bad(tmp_path):
    write(tmp_path / "in/a.parquet", [CHAT | {"label": number % 3} for number in range(6)])
    fields = {"text": {"kind": "chat", "from": "messages"}}
    assert convert(tmp_path / "in", tmp_path, CHAT, fields=fields).splits == {"train": 6}
