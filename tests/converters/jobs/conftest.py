import pytest

from converters.formats.shards import Shards
from jaxdata.store.io.location import Location
from tests import s3
from tests.converters.jobs.support import shard
from tests.converters.sources import SPEECH


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Each shard is a task, as large ones are."""
    monkeypatch.setattr(Shards, "sized", False)
    for number in (1, 2, 3):
        shard(tmp_path / "in", number)
    return {"source": str(tmp_path / "in"), "output": str(tmp_path / "out"), "id": "id", "fields": SPEECH, "workers": 1}


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """A function that returns the number of clips that the counting codecs got since its last call."""
    log = tmp_path / "codec.log"
    log.touch()
    monkeypatch.setenv("CODEC_LOG", str(log))

    def count():
        clips = log.read_text().count("clip")
        log.write_text("")
        return clips

    return count


@pytest.fixture(scope="module")
def bucket():
    with s3.server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield Location("s3://bucket")
