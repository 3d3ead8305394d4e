"""Audio to codes: decoding beside Lhotse with a codec that does no work, and Mimi beside its own `encode`."""

import contextlib
import functools
import io
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.signal
import soundfile
import torch
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.conversion.timing import Job, compare, level_the_field, ours
from benchmarks.corpus import FOLDER, built
from benchmarks.timing import Benchmark, Row, figure, isolated, with_peers
from converters.audio import CodecInfo
from tests.converters.audio.sounds import audio_file, ffmpeg_file, save_random_mimi

_RATE, _HOP, _PER_GROUP = 24_000, 1920, 500
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_PER_RECORDING, _COPIES = 150, 8
_FORMATS = {"flac": 16_000, "wav": 22_050, "mp3": 48_000, "opus": 16_000}
"""At the rates of LibriSpeech, LJSpeech, Common Voice and GigaSpeech."""


class Idle:
    """A codec with Mimi's rates that does no work."""

    def __init__(self, codebooks: int | None, device: str) -> None:
        self.info = CodecInfo("idle", "1", _RATE, _RATE / _HOP, codebooks=1, codebook_size=2, latent_dim=0)

    def encode(self, waveforms: Sequence[np.ndarray]) -> list[tuple[np.ndarray, None]]:
        return [(np.zeros((-(-len(each) // _HOP), 1), np.int32), None) for each in waveforms]


@functools.cache
def voice(rate: int, seconds: int = 40) -> np.ndarray:
    """A buzz through moving resonances, in syllables. FLAC halves it, as it does speech."""
    rng, syllables = np.random.default_rng(0), []
    for _ in range(5 * seconds):
        time_axis = np.arange(rate // 5) / rate
        sound = scipy.signal.sawtooth(2 * np.pi * rng.uniform(90, 220) * time_axis) + rng.normal(0, 0.3, rate // 5)
        formants = (scipy.signal.iirpeak(rng.uniform(low, 2.5 * low), 5, rate) for low in (300, 900, 2200))
        syllables.append(sum(scipy.signal.lfilter(*each, sound) for each in formants) * np.hanning(rate // 5))
    return (0.2 * np.concatenate(syllables) + rng.normal(0, 0.001, rate * seconds)).astype(np.float32)


def durations(count: int) -> np.ndarray:
    """Seconds, as long as the headline's clips at 25 frames a second."""
    return np.random.default_rng(0).lognormal(np.log(6.8), 0.55, count).clip(1, 30).round(2)


def _encoded(samples: np.ndarray, format: str) -> bytes:
    if format in ("flac", "wav"):
        return audio_file(samples, _FORMATS[format], format.upper())
    container, codec, bit_rate = ("mp3", "libmp3lame", 64_000) if format == "mp3" else ("ogg", "libopus", 32_000)
    return ffmpeg_file(samples, _FORMATS[format], container, codec, bit_rate=bit_rate)


def speech_corpus(format: str, per_file: int) -> Path:
    """Audio files beside a NeMo manifest, each a clip or a recording of several. Encoding is slow, so they repeat."""

    def build(folder: Path) -> None:
        rate, lines = _FORMATS[format], []
        for number, own in enumerate(durations(_PER_RECORDING).reshape(-1, per_file)):
            data = _encoded(np.resize(np.roll(voice(rate), 997 * number), round(own.sum() * rate)), format)
            for name in (f"{number}-{copy}.{format}" for copy in range(_COPIES)):
                (folder / name).write_bytes(data)
                for offset, duration in zip(np.cumsum(own) - own, own, strict=True):
                    segment = {"offset": round(offset, 2)} if per_file > 1 else {}
                    lines.append({"audio_filepath": name, "duration": duration, "text": "a", **segment})
        (folder / "manifest.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    return built(f"audio-{format}-{_PER_RECORDING}x{_COPIES}-{per_file}", build)


def _convert(source: Path) -> None:
    with tempfile.TemporaryDirectory(dir=FOLDER) as output:
        codes = {"kind": "codes", "from": "audio", "codec": f"{__name__}:Idle"}
        config = {"fields": {"text": {"kind": "text", "tokenizer": "bytes"}, "codes": codes}}
        ours(config, source / "manifest.jsonl", Path(output))()


def _load_each(cuts: list[Any]) -> None:
    for cut in cuts:
        cut.resample(_RATE).load_audio()


def _load_recording(cuts: list[Any]) -> None:
    """Lhotse reads the recording once, and resamples slices of it, which is faster than resampling it whole."""
    from lhotse.augmentation import Resample

    samples, rate = cuts[0].recording.load_audio(), cuts[0].sampling_rate
    resample = Resample(rate, _RATE)
    for cut in cuts:
        resample(samples[:, round(cut.start * rate) : round(cut.end * rate)])


def _lhotse_jobs(source: Path, running: contextlib.ExitStack) -> dict[str, Job]:
    """The manifest is ready, the workers are running, and they keep the samples to themselves."""
    import lhotse

    torch.set_num_threads(1)
    lhotse.set_current_audio_backend("LibsndfileBackend")
    recordings = functools.cache(lambda name: lhotse.Recording.from_file(source / name))
    cuts: dict[str, list[Any]] = {}
    for line in map(json.loads, (source / "manifest.jsonl").read_text().splitlines()):
        cut = recordings(line["audio_filepath"]).to_cut()
        if "offset" in line:
            cut = cut.truncate(offset=line["offset"], duration=line["duration"])
        cuts.setdefault(line["audio_filepath"], []).append(cut)
    pool = running.enter_context(multiprocessing.get_context("fork").Pool())
    jobs = {"Lhotse, cut by cut": functools.partial(pool.map, _load_each, cuts.values())}
    if len(cuts) == _COPIES:
        jobs["Lhotse, whole recordings"] = functools.partial(pool.map, _load_recording, cuts.values())
        if next(iter(cuts)).endswith(".mp3"):
            del jobs["Lhotse, cut by cut"]  # it scans the file for each cut, which takes ten times as long
    return jobs


def _time_decoding(source: Path, peers: bool) -> dict[str, float]:
    """The faster of two runs for each side, in one process, so that the second finds everything loaded."""
    with contextlib.ExitStack() as running:
        jobs = (_lhotse_jobs(source, running) if peers else {}) | {"jaxdata": functools.partial(_convert, source)}
        seconds = dict.fromkeys(jobs, np.inf)
        level_the_field()
        for name in 2 * list(jobs):
            began = time.perf_counter()
            jobs[name]()
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    return seconds


def _decoding(name: str, format: str, per_file: int) -> Iterator[Row]:
    seconds = isolated(_time_decoding, speech_corpus(format, per_file), with_peers())
    rates = {side: _COPIES * durations(_PER_RECORDING).sum() / each for side, each in seconds.items()}
    mine = rates.pop("jaxdata")
    peer = {"peer": max(rates.values()), "peer_name": max(rates, key=rates.__getitem__)} if rates else {}
    yield figure(name, "x real time", mine, **peer)


def _mimi_folder() -> str:
    """A model of Mimi's size, with random weights."""
    return str(built("random-mimi", save_random_mimi))


def _wavs_in_parquet(count: int) -> Path:
    def build(folder: Path) -> None:
        files = [audio_file(voice(_RATE)[i : i + int(each * _RATE)]) for i, each in enumerate(durations(count))]
        pq.write_table(pa.table({"audio": files}), folder / "clips.parquet", _PER_GROUP, compression="none")

    return built(f"source-audio-{count}", build)


def _encode_in_batches(size: int, source: Path, output: Path) -> Job:
    """Clips are sorted by length and padded with zeros, which changes the last frames of all but the longest."""
    from transformers import MimiModel

    codec = _mimi_folder()

    def job() -> None:
        model, file = MimiModel.from_pretrained(codec).to(_DEVICE), pq.ParquetFile(source / "clips.parquet")
        writer = ArrayRecordWriter(str(output / "codes.array_record"), "group_size:1,uncompressed")
        for group in file.iter_batches(_PER_GROUP):
            clips = sorted((soundfile.read(io.BytesIO(each.as_py()), dtype="float32")[0] for each in group[0]), key=len)
            for first in range(0, len(clips), size):
                some = [torch.from_numpy(each) for each in clips[first : first + size]]
                padded = torch.nn.utils.rnn.pad_sequence(some, batch_first=True)[:, None].to(_DEVICE)
                with torch.inference_mode():
                    codes = model.encode(padded, num_quantizers=8).audio_codes.cpu().numpy()
                for clip, own in zip(some, codes, strict=True):
                    writer.write(own[:, : -(-len(clip) // _HOP)].T.astype(np.uint16).tobytes())
        writer.close()

    return job


def _our_mimi(source: Path, output: Path) -> Job:
    from transformers import MimiModel  # noqa: F401  both sides have their imports done

    return ours({"fields": {"codes": {"kind": "codes", "from": "audio", "codec": _mimi_folder()}}}, source, output)


def _mimi(name: str, count: int, batch: int) -> Iterator[Row]:
    peers = {
        "MimiModel.encode, per clip": functools.partial(_encode_in_batches, 1),
        "MimiModel.encode, padded batches": functools.partial(_encode_in_batches, batch),
    }
    return compare(name, count, _wavs_in_parquet(count), _our_mimi, peers)


def benchmarks() -> Iterator[Benchmark]:
    for format in _FORMATS:
        for form, per_file in (("clips", 1), ("segments", _PER_RECORDING)):
            name = f"decode {format} {form}"
            build = functools.partial(speech_corpus, format, per_file)
            yield Benchmark(name, functools.partial(_decoding, name, format, per_file), build)
    name, (count, batch) = f"convert audio with Mimi on {_DEVICE}", (3000, 16) if _DEVICE == "cuda" else (24, 4)
    yield Benchmark(
        name, functools.partial(_mimi, name, count, batch), lambda: (_mimi_folder(), _wavs_in_parquet(count))
    )
