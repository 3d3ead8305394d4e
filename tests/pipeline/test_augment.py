"""Speed, reverberation and noise in a pipeline, and transforms that state new lengths."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.signal

import converters
import jaxdata
from tests.runs import assert_same, joined

RATE = 8000


def convert(path, clips, rate=RATE):
    rows = (
        {"id": str(n), "audio": {"array": clip, "sampling_rate": rate}, "text": [n]} for n, clip in enumerate(clips)
    )
    fields = {"audio": {"kind": "audio", "sample_rate": rate}, "text": "tokens"}
    converters.convert({"source": rows, "output": str(path), "id": "id", "fields": fields})
    return str(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("augment"), np.random.default_rng(0)
    rooms = [rng.uniform(-0.3, 0.3, size) * np.exp(-np.arange(size) / 50) for size in (200, 333)]
    for room, peak in zip(rooms, (0, 40), strict=True):
        room[peak] = 0.9
    clips = {
        "speech": [rng.uniform(-0.3, 0.3, size) for size in rng.integers(900, 3000, 12)],
        "noise": [rng.uniform(-0.5, 0.5, size) for size in (500, 9000)],
        "rooms": rooms,
    }
    return {name: convert(folder / name, [clip.astype(np.float32) for clip in own]) for name, own in clips.items()}


def run(data, transform=None, state=None, **keys):
    config = {"sources": [data["speech"]], "layout": "waveform", "batch": {"rows": 2, "length": 8000}, "epochs": 5}
    return jaxdata.Pipeline.from_config(config | keys, transform=transform, state=state)


def waveforms(pipeline):
    """Each example's id, with its samples in the batch."""
    for step, batch in enumerate(pipeline.host_batches()):
        for row, ids in enumerate(pipeline.explain(step)):
            for number, id in enumerate(ids, 1):
                yield id, batch["audio"][row][batch["segment_ids"][row] == number]


def stored(path):
    return {example["id"]: example["audio"] for example in jaxdata.open(path)}


def snr(signal, noisy):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(noisy - signal))


def test_speed_then_room_then_noise_as_scipy_makes_them(data):
    augment = {"speed": [0.9, 1.0, 1.1], "reverb": {"path": data["rooms"]}, "noise": {"path": data["noise"], "snr": 30}}
    speech, rooms, seen = stored(data["speech"]), stored(data["rooms"]), []
    for id, found in waveforms(run(data, augment=augment)):
        sped = {down: scipy.signal.resample_poly(speech[id], 10, down) for down in (9, 10, 11)}
        [(down, clip)] = [each for each in sped.items() if len(each[1]) == len(found)]
        for name, room in rooms.items():
            heard = scipy.signal.convolve(clip, room)[np.abs(room).argmax() :][: len(clip)]
            if abs(snr(heard * np.linalg.norm(clip) / np.linalg.norm(heard), found) - 30) < 0.01:
                seen.append((down, name))
    assert len(seen) == 5 * 12 and len(set(seen)) == 3 * 2


def test_noise_comes_by_chance_at_a_drawn_ratio_and_from_anywhere_in_its_clips(data):
    speech, noise = stored(data["speech"]), {"path": data["noise"], "snr": [5, 20], "chance": 0.7}
    pairs = [(speech[id], found) for id, found in waveforms(run(data, augment={"noise": noise}, epochs=30))]
    noisy = [pair for pair in pairs if not np.array_equal(*pair)]
    ratios = np.sort([snr(*pair) for pair in noisy])
    assert 0.6 < len(noisy) / len(pairs) < 0.8 and ratios[0] >= 5 and ratios[-1] <= 20
    assert np.abs(ratios - np.linspace(5, 20, len(ratios))).max() < 0.12 * 15  # Kolmogorov and Smirnov, at 0.1%
    assert len({tuple(np.sign(found - clip)[:40]) for clip, found in noisy}) > 0.4 * len(noisy)


def test_an_augmented_run_resumes_on_other_hosts_and_only_with_the_same_noise(data, tmp_path):
    def keys(noise):
        return {"augment": {"speed": [0.9, 1.1], "noise": {"path": noise, "snr": [0, 9]}}, "crop": 1000}

    iterator = iter(run(data, **keys(data["noise"])).host_batches())
    next(iterator)
    state, moved = iterator.get_state(), str(shutil.copytree(data["noise"], tmp_path / "moved"))
    resumed = run(data, state=state, **keys(moved))
    for whole, *hosts in zip(iterator, *(resumed.host_batches(host, 2) for host in range(2)), strict=True):
        assert_same(joined(hosts), whole)
    with pytest.raises(jaxdata.StateError):
        list(run(data, state=state, **keys(data["rooms"])).host_batches())


class Padding:
    """Adds up to 99 samples of silence."""

    def lengths(self, lengths, keys):
        return {"audio": lengths["audio"] + keys[:, 0] % 100}

    def __call__(self, example, rng):
        return example | {"audio": np.pad(example["audio"], (example["random_key"][0] % 100, 0))}


def test_a_transform_may_change_lengths_after_the_speed_has(data):
    speech, added = stored(data["speech"]), set()
    for id, found in waveforms(run(data, Padding(), augment={"speed": [2.0]})):
        clip = scipy.signal.resample_poly(speech[id], 1, 2)
        np.testing.assert_array_equal(found, np.pad(clip, (len(found) - len(clip), 0)))
        added.add(len(found) - len(clip))
    assert len(added) > 30


def test_what_cannot_be_augmented_is_refused(data, tmp_path):
    other_rate = convert(tmp_path / "fast", [np.full(900, 0.1, np.float32)], 16000)
    for keys, message in [
        ({"augment": {"reverb": {"path": other_rate}}}, "at the 8000 Hz .* at 16000 Hz"),
        ({"augment": {"reverb": {"path": data["rooms"], "field": "text"}}}, "one of the audio fields"),
        ({"augment": {"reverb": {"path": data["rooms"]}}, "layout": {"parts": [{"text": "text"}]}}, "reads none"),
    ]:
        with pytest.raises(jaxdata.ConfigError, match=message):
            run(data, **keys)


def test_the_code_of_the_guide_runs(data, monkeypatch, tmp_path):
    (tmp_path / "data").symlink_to(Path(data["speech"]).parent)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/augmenting.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names := {"__name__": "__main__"})
    assert names["features"].shape == (4, 128, 300) and names["delayed"]["audio"][:, 0].tolist() == [0] * 4
