"""Small shards, and a codec that counts its calls."""

import io
import os
import pathlib
import shutil
import wave

import numpy as np
import pyarrow as pa

import converters
from converters.audio import CodecInfo
from tests.converters.sources import as_stored, clips, file_states, write

CODEC = "tests.converters.jobs.support:Counting"
OTHER_CODEC = "tests.converters.jobs.support:Reversing"
RATE, HOP = 8000, 100


def shard(folder, number, count=30):
    """Its last row is rejected."""
    rows = clips(count, number, f"shard{number}")
    write(folder / f"{number:02}.parquet", [*rows, rows[0] | {"id": f"bad-{number}", "codes": []}])
    return as_stored(rows)


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in file_states(folder))


def stored_bytes(folder):
    """All that the files of a dataset hold, with its Arrow files decompressed."""
    paths = list(file_states(folder))
    tables = [pa.ipc.open_file(path).read_all().to_pydict() for path in paths if path.match("parts/*.arrow")]
    return b"".join(path.read_bytes() for path in paths) + str(tables).encode()


def stops_of(config, tmp_path, monkeypatch):
    """Converts, and returns a copy of the output as a kill would leave it, for each rename and each deletion.

    Those of the index are left out: threads write it side by side, under names that no snapshot has yet.
    """
    stops, out = [], pathlib.Path(config["output"])

    def copying(method):
        def step(path, *arguments, **options):
            if path.exists() and out in path.parents and out / "index" not in path.parents:
                stops.append(shutil.copytree(out, tmp_path / f"stop-{len(stops)}"))
            return method(path, *arguments, **options)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "replace", copying(pathlib.Path.replace))
        patch.setattr(pathlib.Path, "unlink", copying(pathlib.Path.unlink))
        return converters.convert(config), stops


class Counting:
    """A frame's codes are its first two samples. It logs each load and each clip in the file $CODEC_LOG."""

    info = CodecInfo("counting", "counting-1", RATE, RATE / HOP, 2, 1024, 0)

    def __init__(self, codebooks=None, device="auto"):
        self._log("load")

    def encode(self, waveforms):
        self._log(*["clip"] * len(waveforms))
        return [(self.codes(np.rint(samples * 32768).astype(np.int64)), None) for samples in waveforms]

    @staticmethod
    def codes(samples):
        return samples.reshape(-1, HOP)[:, :2]

    def _log(self, *events):
        with open(os.environ.get("CODEC_LOG", os.devnull), "a") as file:
            file.writelines(f"{event} {os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}\n" for event in events)


class Reversing(Counting):
    info = Counting.info._replace(name="reversing", identity="reversing-1")

    @staticmethod
    def codes(samples):
        return samples.reshape(-1, HOP)[:, 1::-1]


def recording(seed, frames=5):
    """The bytes of a WAV file, and the codes that `Counting` gives for it."""
    samples = np.random.default_rng(seed).integers(0, 1024, frames * HOP).astype(np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue(), Counting.codes(samples).tolist()
