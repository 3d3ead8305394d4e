"""`jaxdata convert` and `jaxdata verify`, the configs in configs/convert, and the examples in the docs."""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import converters
import jaxdata
from jaxdata.cli import main
from tests.converters.sources import SPEECH, clips, convert, train_tokenizer, write

ROOT = Path(__file__).parents[2]


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """What the configs and the docs read, in the working folder."""
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        rows = [row | {"instruction": None, "lang": "en"} for row in clips(60, number, f"s{number}", codebooks=8)]
        layers = [
            {f"nano_layer_{k + 1}": each for k, each in enumerate(np.array(row["codes"]).T.tolist())} for row in rows
        ]
        write(tmp_path / f"shards/{number}.tar", rows)
        write(tmp_path / f"shards/{number}.jsonl", rows)
        write(tmp_path / f"shards/{number}.parquet", [row | more for row, more in zip(rows, layers, strict=True)])
    train_tokenizer(tmp_path / "openai-community/gpt2")  # a folder of that name is taken before the hub


def test_sources_and_an_output_are_enough(shards):
    arguments = ["convert", "shards/0.tar", "shards/1.tar", "--output", "out", "fields.codes.codebook_size=1024"]
    status, output = run(*arguments, "--dry-run")
    assert (status, os.path.exists("out")) == (0, False)
    assert "Expect about 120 examples" in output
    status, output = run(*arguments)
    assert status == 0
    assert all(each in output for each in ("codebooks: 8", "--tokenizer", "read 120, written 120, rejected 0"))
    assert "up to date" in run("convert", "out/config.yaml")[1]
    status, output = run(*arguments, "--tokenizer", "bytes")
    assert (status, "--overwrite" in output) == (1, True)
    assert run(*arguments, "fields.text.tokenizer=bytes", "--overwrite")[0] == 0
    assert jaxdata.open("out").fields["text"].kind == "text"


@pytest.mark.parametrize(
    "arguments", [["absent.yaml"], ["shards"], ["absent", "-o", "out"], ["shards/0.tar", "-o", "shards"]]
)
def test_a_mistake_is_one_message(shards, arguments):
    status, output = run("convert", *arguments)
    assert (status > 0, output.count("Error:")) == (True, 1)


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_verify_names_every_missing_cut_or_flipped_file(tmp_path, store):
    train_tokenizer(tmp_path / "tokenizer")
    fields = SPEECH | {"text": {"kind": "text", "tokenizer": tmp_path / "tokenizer"}}
    source = write(tmp_path / "a.jsonl", [*clips(40), {}])
    dataset = Path(convert(source, tmp_path / "out", fields, store=store).output)
    assert run("verify", dataset, "--deep", "--tokenizer", tmp_path / "tokenizer")[0] == 0
    assert run("verify", dataset, "--tokenizer", "bytes")[0] == 1
    for path in [
        path for path in dataset.rglob("*") if path.is_file() and path.name not in ("config.yaml", "jaxdata.lock")
    ]:
        data, name = path.read_bytes(), "/".join(path.relative_to(dataset).parts[:2])
        middle = next(at for at in range(len(data) // 2, len(data)) if not data[at : at + 1].isspace())
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        for damaged, options in [(None, []), (data[:-1], []), (flipped, ["--deep"])]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            status, output = run("verify", dataset, *options)
            assert (status, name in output) == (1, True), (path, output)
        path.write_bytes(data)


def test_verify_tells_changed_sources_from_touched_and_missing_ones(tmp_path):
    source = write(tmp_path / "a.jsonl", clips(5))
    dataset = convert(source, tmp_path / "out").output
    source.touch()
    assert converters.verify(dataset).ok
    source.write_bytes(source.read_bytes().replace(b"clip-1", b"clip-9"))
    assert converters.verify(dataset).problems == [f"The source {source} has changed since the conversion."]
    source.unlink()
    status, output = run("verify", dataset)
    assert (status, "missing" in output) == (0, True)


@pytest.mark.parametrize(
    "name",
    sorted(path.name for stem in ("tar", "parquet", "jsonl") for path in ROOT.glob(f"configs/convert/{stem}*.yaml")),
)
def test_a_ready_config_runs(shards, name):
    status, output = run("convert", shutil.copy(ROOT / "configs/convert" / name, name))
    assert (status, "written 120, rejected 0" in output) == (0, True), output


@pytest.mark.parametrize("page", ["converting.md", "jobs.md"])
def test_the_examples_in_the_docs_run(shards, page):
    """A YAML block becomes speech.yaml, or its fields. Commands that need a cluster or a bucket are left out."""
    shutil.copy(ROOT / "configs/convert/tar.yaml", "speech.yaml")
    blocks = re.findall(r"```(yaml|sh|python)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert blocks
    for number, (language, text) in enumerate(blocks):
        if language == "python":
            exec(text, {"__name__": "example"})
        elif language == "yaml":
            config = {"source": "shards/*.jsonl", "output": f"out-{number}"} | yaml.safe_load(text)
            assert converters.convert(config).rejected == 0
        for line in text.splitlines() if language == "sh" else ():
            if line.startswith("jaxdata") and "ray" not in line and "://" not in line:
                status, output = run(*shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "0"), comments=True)[1:])
                assert status == 0, output


def test_no_name_from_a_source_reaches_the_terminal_raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    escape = "\x1b]0;title\x07\u202e"
    rows = [{"id": f"{escape}{i}", "text": "a b", "split": escape, escape: [[]], f"n{escape}": 1} for i in range(30)]
    for name in "ab":
        source = write(tmp_path / f"in/{name}{escape}.jsonl", [*rows, {"id": escape}])
    write(tmp_path / f"broken/{escape}.tar", b"x" * 2000)
    write(tmp_path / "join.jsonl", [{"id": f"{escape}1", f"m{escape}": 1}, {"id": escape}])
    said = [
        run("convert", "broken", "-o", "no"),
        run("convert", "in", "-o", "no"),
        run("convert", "in", "--dry-run"),
        run("convert", source, "-o", "out"),
        run("convert", "out", "-o", "joined", "join=join.jsonl"),
        run("export", "out", "-o", escape),
    ]
    source.unlink()
    said.append(run("verify", "out"))
    assert [status for status, _ in said[3:]] == [0] * 4
    assert [output for _, output in said if not output.replace("\n", "").isprintable()] == []


@pytest.mark.parametrize("store", ["array_record", "tensorstore"])
def test_a_deep_verify_names_the_example_of_a_damaged_record(tmp_path, store):
    rows = [{"id": f"doc-{i}", "text": f"<{i:02}>" * 20} for i in range(30)]
    dataset = convert(rows, tmp_path / "out", {"text": "string"}, id="id", store=store).output
    for path in Path(dataset, "parts").rglob("*"):
        if path.is_file() and b"<17>" in (data := path.read_bytes()):
            path.write_bytes(data.replace(b"<17>", b"<71>", 1))
    status, output = run("verify", dataset, "--deep")
    assert (status, re.findall(r"doc-\d+", output)) == (1, ["doc-17"])
