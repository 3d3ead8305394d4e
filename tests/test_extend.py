"""A user's own kind, part, preset and reader, from the manual and from the example package."""

import ast
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import converters
import jaxdata
from jaxdata import extend
from jaxdata.layouts.parts.base import KINDS

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Works in an empty folder, and forgets the parts that a test adds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    before = set(KINDS)
    yield
    for key in set(KINDS) - before:
        del KINDS[key]


def test_the_manual_adds_a_kind_a_part_a_preset_and_a_reader():
    blocks = re.findall(r"```python( title.*?)?\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    Path("mine.py").write_text("\n".join(code for title, code in blocks if title))
    names = {}
    exec("\n".join(code for title, code in blocks if not title), names)
    assert [example["id"] for example in jaxdata.open("data/prompts")] == ["a0001", "a0002"]


def png(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def patches_by_loops(pixels, side):
    patches = []
    for top in range(0, pixels.shape[0], side):
        for left in range(0, pixels.shape[1], side):
            patch, seen = np.zeros((side, side, 3)), pixels[top : top + side, left : left + side]
            patch[: seen.shape[0], : seen.shape[1]] = seen
            patches.append(patch.ravel())
    return np.array(patches)


def test_images_are_packed_as_patches_and_their_dataset_and_state_import_nothing():
    rng = np.random.default_rng(0)
    images = {f"image {i}": rng.integers(0, 256, (*rng.integers(1, 14, 2), 3), np.uint8) for i in range(30)}
    rows = [{"id": name, "image": png(pixels), "text": name} for name, pixels in images.items()]
    rows.append({"id": "broken", "image": b"no image", "text": "x"})
    fields = {"image": {"kind": "image_patches:Image", "patch": 4}, "text": "text"}
    keys = {"output": "data", "id": "id", "tokenizer": "bytes", "fields": fields}
    assert converters.convert(keys | {"source": iter(rows)}).rejected == 1

    config = {"sources": ["data"], "layout": "image_patches:captioner", "batch": {"rows": 2, "length": 64}}
    pipeline, seen = jaxdata.Pipeline.from_config(config), []
    batches = iter(pipeline.host_batches(0, 1))
    for step, batch in enumerate(batches):
        for row, names in enumerate(pipeline.explain(step)):
            for segment, name in enumerate(names, 1):
                own, is_patch = batch["segment_ids"][row] == segment, batch["patch_mask"][row]
                np.testing.assert_array_equal(batch["patches"][row, own & is_patch], patches_by_loops(images[name], 4))
                assert batch["labels"][row, own & ~is_patch].tolist() == [*name.encode(), 257]
                assert (batch["labels"][row, own & is_patch] == -100).all()
                seen.append(name)
    assert sorted(seen) == sorted(images)

    Path("state.json").write_text(json.dumps(batches.get_state()))
    program = """
import json, sys, converters, jaxdata
assert jaxdata.open("data")[0]["image"].shape[1] == 48
converters.verify("data")
converters.convert({"source": "data", "output": "fewer", "filter": {"id": {"not": ["image 0"]}}})
try:
    config = {"sources": ["data"], "layout": {"parts": [{"text": "text"}]}, "batch": {"rows": 2, "length": 64}}
    jaxdata.Pipeline.from_config(config, state=json.load(open("state.json")))
except jaxdata.StateError:
    print("image_patches" in sys.modules)
"""
    path = f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'examples')]!r}"
    done = subprocess.run([sys.executable, "-c", path + program], stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.strip() == "False"


def test_the_example_package_needs_only_the_names_for_extensions():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "examples/image_patches").glob("*.py")]
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith(("jaxdata", "converters"))} == {"jaxdata.extend"}


class Pairs(extend.Field):
    @classmethod
    def describe(cls, options):
        return {"dtype": "int16", "width": 2}

    @classmethod
    def convert(cls, cell, options):
        return np.reshape(cell, (-1, 2))


def with_part(spans):
    """A pipeline of an own part before a text. `spans(binder, slot, stored)` is what the part's `bind` gives."""

    class Own(extend.Part):
        key = "own"
        own: str

        def bind(self, binder):
            slot, _, stored = binder.read(self.own, Pairs)
            return spans(binder, slot, stored)

    for name, row in {"data": {"pairs": [1, 2, 3, 4], "text": [9]}, "new": {"pairs": [5, 6]}}.items():
        fields = {key: {"kind": f"{__name__}:Pairs" if key == "pairs" else "tokens"} for key in row}
        converters.convert({"source": iter([row]), "output": name, "fields": fields})
    layout = {"parts": [Own("pairs", loss=False), {"text": "text"}]}
    return jaxdata.Pipeline.from_config({"sources": ["data"], "layout": layout, "batch": {"rows": 1, "length": 3}})


def one_span(binder, shape, instructions, size):
    return extend.Spans([binder.span({extend.Channel("own", int, shape): instructions}, size)])


def test_a_part_reads_its_own_kind_and_takes_prompts_that_have_only_that_field():
    pipeline = with_part(lambda binder, slot, stored: one_span(binder, (2,), extend.copy(stored), extend.Size(slot)))
    assert pipeline.batch_at(0)["own"].tolist() == [[[1, 2], [3, 4], [0, 0]]]
    assert [batch["own"].tolist() for batch in pipeline.prompts(source="new")] == [[[[0, 0], [0, 0], [5, 6]]]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        (lambda binder, slot, stored: one_span(binder, (3,), extend.copy(stored), extend.Size(slot)), "copies 2 v"),
        (lambda binder, slot, stored: one_span(binder, (2,), extend.copy(stored), extend.Size(slot, 2)), "per_unit=2"),
        (lambda binder, slot, stored: one_span(binder, (2,), extend.copy(stored), extend.Size()), "slot=None"),
        (lambda binder, *_: one_span(binder, (), extend.literal([1, 2]), extend.Size(extra=3)), "2 literals"),
        (lambda binder, *_: binder.span({}), "to return `Spans"),
        (lambda binder, *_: binder.span({}) and extend.Spans([]), "each span"),
    ],
)
def test_a_part_that_would_write_wrong_values_is_refused(spans, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        with_part(spans)
