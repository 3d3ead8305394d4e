import functools
import http.server
import threading

import pytest

from jaxdata import DataError, Error
from tests.converters.corpora import producers
from tests.converters.corpora.producers import convert, segment


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_corpus_at_a_url_gives_the_same_dataset(tmp_path, url, datasets):
    producers.token_shards(tmp_path / "tokens", [1, 0, 2, 3, 0], 2, eos_id=0)
    producers.latent_dir(tmp_path / "latents", [segment("x"), segment("y", 9)], timings=[producers.timing("x")])
    producers.codec_cache(tmp_path / "cache", producers.higgs_clips(), [("r0", "r1", "ann", "train")])
    rows, _ = producers.moss_corpus(tmp_path / "moss", count=4, shards=1)
    rows[1]["target_locator"]["path"] = "shards/0.tar"
    producers.write_moss_index(tmp_path / "moss", rows)
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    for name in ("tokens", "latents", "cache", "moss", "saved"):
        local, remote = (
            convert(tmp_path / name, tmp_path / f"{name}-1"),
            convert(f"{url}/{name}/", tmp_path / f"{name}-2"),
        )
        assert local[0].fingerprint == remote[0].fingerprint


def test_a_corpus_at_a_url_cannot_name_a_local_file(tmp_path, url):
    producers.moss_corpus(tmp_path / "moss")
    with pytest.raises(DataError, match="expected a path below the manifest"):
        convert(f"{url}/moss", tmp_path / "out")


@pytest.mark.parametrize("source", ["az://bucket/corpus", "ftp://127.0.0.1/a.jsonl"])
def test_an_unknown_kind_of_url_is_refused_before_any_request(tmp_path, monkeypatch, source):
    monkeypatch.setattr("jaxdata.store.io.clients._gcs_client", lambda *_: pytest.fail("it was taken for GCS"))
    with pytest.raises(Error, match="expected a path, or an s3://"):
        convert(source, tmp_path / "out")
