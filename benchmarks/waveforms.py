"""Waveforms as torch tensors, beside Lhotse and WebDataset under a DataLoader. All read the same FLAC audio.

Every side gives waveforms and token ids. Log-mel features are left to the device, and timed on no side.
"""

import functools
import io
import json
import random
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.conversion.audio import speech_corpus
from benchmarks.conversion.shards import TOKENIZER
from benchmarks.corpus import built, converted
from benchmarks.timing import Benchmark, Measured, Row, chosen, forked, measure, row

_RATE, _ROWS = 16_000, 16
_WHISPER_SAMPLES, _CROP_SAMPLES = 30 * _RATE, 2 * _RATE
_SPEEDS, _SNR = [0.9, 1.0, 1.1], (5, 20)
_WHISPER = {"name": "whisper", "language": "en", "task": "transcribe"}
_WHISPER_TOKENS = ("startoftranscript", "en", "transcribe", "notimestamps")


class Case(NamedTuple):
    name: str
    per_file: int
    """The clips that each file of the corpus is as long as."""
    crop: bool = False
    whisper: bool = False
    augmented: bool = False


_CASES = [
    Case("waveform, whole clips", 1),
    Case("waveform, crops of clips", 1, crop=True),
    Case("waveform, crops of long recordings", 150, crop=True),
    Case("whisper", 1, whisper=True),
    Case("waveform with speed, reverberation and noise", 1, augmented=True),
]


def _files(case: Case) -> dict[Path, str]:
    """Each file with a transcript."""
    folder = speech_corpus("flac", case.per_file)
    lines = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    return {folder / line["audio_filepath"]: "some words that were said " * 4 for line in lines}


def _dataset(case: Case) -> str:
    fields = {"audio": {"kind": "audio", "codec_options": {"max_clip_bytes": 1 << 30}}}
    fields["text"] = {"kind": "text", "tokenizer": TOKENIZER}
    rows = ({"audio": path.read_bytes(), "text": text} for path, text in _files(case).items())
    return converted(f"waveforms-{case.per_file}", lambda: {"source": rows, "fields": fields})


def _sounds(kind: str) -> list[Path]:
    """FLAC files of `noise`, which take 20 s each, or of `rooms`, whose responses take half a second."""

    def build(folder: Path) -> None:
        import soundfile

        rng, samples = np.random.default_rng(0), 20 * _RATE if kind == "noise" else _RATE // 2
        for number in range(50):
            fading = np.exp(-np.arange(samples) / (0.08 * _RATE)) if kind == "rooms" else 1
            soundfile.write(folder / f"{number}.flac", rng.normal(0, 0.1, samples) * fading, _RATE)

    return sorted(built(f"augment-{kind}", build).iterdir())


def _sound_dataset(kind: str) -> str:
    rows = ({"audio": path.read_bytes()} for path in _sounds(kind))
    return converted(f"augment-{kind}", lambda: {"source": rows, "fields": {"audio": {"kind": "audio"}}})


def _tars(case: Case) -> list[str]:
    def build(folder: Path) -> None:
        for shard in range(2):
            with tarfile.open(folder / f"{shard}.tar", "w") as archive:
                for path in list(_files(case))[shard::2]:
                    archive.add(path, path.name)

    return sorted(map(str, built(f"waveform-tars-{case.per_file}", build).iterdir()))


def _ours(case: Case) -> Measured:
    import jaxdata

    layout = {"name": "waveform", "counters": False}  # the peers give no ids and positions either
    config: dict[str, Any] = {"sources": [{"path": _dataset(case)}], "layout": layout, "epochs": None}
    mask = "attention_mask"
    if case.whisper:
        specials = {name: 50257 + number for number, name in enumerate(_WHISPER_TOKENS)}
        config |= {"layout": _WHISPER | {"specials": specials}, "batch": {"mode": "pad", "rows": _ROWS, "length": 448}}
        mask = "audio_mask"
    elif case.crop:
        config |= {"crop": {"frames": _CROP_SAMPLES}, "batch": {"mode": "pad", "rows": _ROWS, "length": _CROP_SAMPLES}}
    else:
        config["batch"] = {"mode": "bucket", "rows": _ROWS // 4, "length": _WHISPER_SAMPLES}
    if case.augmented:
        noise = {"path": _sound_dataset("noise"), "snr": _SNR}
        config["augment"] = {"speed": _SPEEDS, "noise": noise, "reverb": {"path": _sound_dataset("rooms")}}
        config["batch"]["length"] = 34 * _RATE  # the longest clip at the slowest speed
    loader = jaxdata.torch.Loader(jaxdata.Pipeline.from_config(config))
    return measure(loader, lambda batch: (int(np.count_nonzero(batch[mask].numpy())), batch["audio"].numel()))


def _collated(case: Case, waveforms: list[Any]) -> tuple[Any, int]:
    """Padded to the longest clip, or to Whisper's 30 seconds. The peers' token ids are taken to cost nothing."""
    import torch

    from benchmarks.torch_peers import empty

    batch = empty((len(waveforms), _WHISPER_SAMPLES if case.whisper else max(map(len, waveforms))), torch.float32)
    for padded, waveform in zip(batch.numpy(), waveforms, strict=True):
        padded[: len(waveform)], padded[len(waveform) :] = waveform, 0
    return batch, sum(map(len, waveforms))


def _lhotse(case: Case, workers: int) -> Any:
    import lhotse
    import torch

    lhotse.set_current_audio_backend("LibsndfileBackend")
    cuts = lhotse.CutSet([lhotse.Recording.from_file(path).to_cut() for path in _files(case)]).repeat()

    if case.augmented:
        rooms = [lhotse.Recording.from_file(path) for path in _sounds("rooms")]
        noises = [lhotse.Recording.from_file(path).to_cut() for path in _sounds("noise")]

    def augmented(cut: Any) -> Any:
        """Quicker than its CutMix, which shuffles all noises for each batch."""
        speed, noise = random.choice(_SPEEDS), random.choice(noises)
        cut = (cut if speed == 1 else cut.perturb_speed(speed)).reverb_rir(random.choice(rooms))
        noise = noise.truncate(offset=random.uniform(0, max(noise.duration - cut.duration, 0)), duration=cut.duration)
        return cut.mix(noise, snr=random.uniform(*_SNR))

    class Clips(torch.utils.data.Dataset):
        def __getitem__(self, batch: Any) -> Any:
            if case.crop:
                batch = batch.truncate(_CROP_SAMPLES / _RATE, offset_type="random")
            batch = map(augmented, batch) if case.augmented else batch
            return _collated(case, [cut.load_audio()[0] for cut in batch])

    if case.crop or case.whisper:
        sampler = lhotse.dataset.DynamicCutSampler(cuts, max_cuts=_ROWS, shuffle=True, shuffle_buffer_size=600)
    else:
        sampler = lhotse.dataset.DynamicBucketingSampler(
            cuts, max_duration=120, num_buckets=8, shuffle=True, buffer_size=600, num_cuts_for_bins_estimate=600
        )
    return _loader(Clips(), workers, sampler=sampler)


def _webdataset(case: Case, workers: int) -> Any:
    import soundfile
    import webdataset

    def decode(sample: dict[str, Any]) -> Any:
        with soundfile.SoundFile(io.BytesIO(sample["flac"])) as file:
            if case.crop:
                file.seek(random.randint(0, max(0, file.frames - _CROP_SAMPLES)))
            return file.read(_CROP_SAMPLES if case.crop else -1, "float32")

    samples = webdataset.WebDataset(_tars(case), resampled=True, shardshuffle=False)
    samples = samples.shuffle(100) if case.per_file == 1 else samples
    return _loader(samples.map(decode).batched(_ROWS, functools.partial(_collated, case)), workers)


def _loader(dataset: Any, workers: int, **options: Any) -> Any:
    from torch.utils.data import DataLoader

    context = "fork" if workers else None
    return DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context, **options)


def _peer(make: Callable[[Case, int], Any], case: Case, workers: int) -> Measured:
    return measure(make(case, workers), lambda batch: (batch[1], batch[0].numel()))


def _run(case: Case) -> Iterator[Row]:
    makers = {"Lhotse": _lhotse} | ({} if case.augmented else {"WebDataset": _webdataset})
    settings = [(name, workers) for name in makers for workers in chosen([2, 3, 0])]
    peers = {f"{name}, {workers} workers": forked(_peer, makers[name], case, workers) for name, workers in settings}
    yield row(case.name, "samples/s", forked(_ours, case), peers)


def _prepare(case: Case) -> None:
    _dataset(case)
    _tars(case)
    for kind in ("noise", "rooms") if case.augmented else ():
        _sound_dataset(kind)


def benchmarks() -> list[Benchmark]:
    return [Benchmark(case.name, functools.partial(_run, case), functools.partial(_prepare, case)) for case in _CASES]
