"""The datasets that chains.py runs on: three corpora, and what appending, joining and deriving make of them.

Example 1000 s + i is the ith of corpus s. Its codes are its number, and token t of its text is 32 number + t.
Paths are no part of a state, so a chain appends or derives by naming another folder.
"""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import converters

SIZES, APPENDED, SPEAKERS = (200, 70, 12), 20, 5
PAGE_SIZE = 16
FIELDS = {
    "text": "tokens",
    "codes": {"kind": "codes", "codebook_size": 4096, "axes": "frames_first"},
    "score": "number",
    "previous": {"kind": "string", "optional": True},
    "secret": "string",
}
STEPS = {"": "adr", "a": "dr", "d": "aer", "r": "d", "ad": "e", "dr": "e"}
"""The steps that lead on from a dataset, which is named by the steps that made it.

a appends, d removes speaker 0, e removes speaker 1 and joins a column, and r joins new names for all speakers.
"""


def example(number):
    place, length = number % 1000, 2 + number * 7919 % 13
    return {
        "id": f"e{number}",
        "group": f"speaker-{place * 31 // 7 % SPEAKERS}",
        "text": [32 * number + at for at in range(length)],
        "codes": [[number]] * length,
        "score": number % 10,
        "previous": f"e{number - 3}" if place >= 3 else None,
        "secret": f"<secret {number}>",
    }


EXAMPLES = {1000 * at + i: example(1000 * at + i) for at, size in enumerate(SIZES) for i in range(size + APPENDED)}


class Dataset(NamedTuple):
    """The model of one dataset. `path` makes the real one when it is first asked for."""

    folder: Path
    corpus: int
    steps: str = ""

    def after(self, step):
        return self._replace(steps=self.steps + step)

    @property
    def numbers(self):
        gone = {f"speaker-{speaker}" for speaker, step in enumerate("de") if step in self.steps}
        count = SIZES[self.corpus] + APPENDED * ("a" in self.steps)
        return [
            each
            for each in range(1000 * self.corpus, 1000 * self.corpus + count)
            if EXAMPLES[each]["group"] not in gone
        ]

    def group(self, number):
        return EXAMPLES[number]["group"].replace("speaker", "voice" if "r" in self.steps else "speaker")

    @property
    def path(self):
        path = self.folder / f"{self.corpus}{self.steps}"
        if not path.exists():
            with mock.patch.dict(os.environ, JAXDATA_PAGE_SIZE=str(PAGE_SIZE)):
                self._convert(path)
            self._check_bytes(path)
        return str(path)

    def _convert(self, path):
        parent, step = self._replace(steps=self.steps[:-1]), self.steps[-1:]
        if step == "a":
            shutil.copytree(parent.path, path)
        if self.steps in ("", "a"):
            rows = [EXAMPLES[each] for each in self.numbers if not step or each not in parent.numbers]
            store = ["array_record", "tensorstore"][self.corpus % 2]
            keys = {"source": iter(rows), "store": store, "id": "id", "group": "group", "fields": FIELDS}
            converters.convert(keys | {"output": path, "append": bool(step)})
        elif step == "a":  # the original has grown, and is derived again
            self._replace(steps="ad")._derive(path)
        else:
            self._derive(path)

    def _derive(self, path):
        parent, step, keys = self._replace(steps=self.steps[:-1]), self.steps[-1], {}
        if step in "de":
            keys["filter"] = {"group": {"not": [f"{'voice' if 'r' in self.steps else 'speaker'}-{'de'.index(step)}"]}}
        if step in "er":
            column = {each: {"group": self.group(each)} if step == "r" else {"rank": each} for each in parent.numbers}
            keys["join"] = table = self.folder / f"{path.name}.jsonl"
            table.write_text("".join(json.dumps({"id": f"e{each}"} | own) + "\n" for each, own in column.items()))
        converters.convert({"source": parent.path, "output": path} | keys)

    def _check_bytes(self, path):
        """The files hold the text and the tokens of the dataset's own examples, and of no other."""
        stored, numbers = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file()), set(self.numbers)
        for number, row in EXAMPLES.items():
            assert (row["secret"].encode() in stored) == (number in numbers), (path, number)
            if len(row["text"]) > 4 and number > 100:  # fewer or smaller numbers occur in the index too
                assert (np.array(row["text"], np.int32).tobytes() in stored) == (number in numbers), (path, number)
