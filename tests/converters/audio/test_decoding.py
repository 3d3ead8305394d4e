"""Cells to samples. A codec that returns its input shows what any codec would get."""

import gc
import http.server
import io
import os
import re
import struct
import threading
import time
import tracemalloc

import numpy as np
import pytest
import scipy.signal
import soundfile

from converters.audio import Clip, decoding, is_audio, segments, short_flac
from converters.audio.fields import AudioFields
from converters.audio.levels import measure
from converters.audio.recording import ArrayRecording
from converters.audio.wav import WavRecording
from converters.fields.kinds import field_spec
from converters.reading.rows import Rows
from jaxdata import ConfigError
from tests.converters.audio.sounds import LOUDNESS, SAMPLES, Samples, audio_file, decoded_by_packets, ffmpeg_file, sound

LOSSY = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "m4a": ("ipod", "aac"),
    "aac": ("adts", "aac"),
}


def fields(codec, **keys):
    return AudioFields({"x": field_spec("x", {"kind": "latents", "from": "audio", "codec": codec, **keys})})


def batch(cells):
    return Rows({"audio": list(cells)}, range(len(cells)))


def decode(cells, rate=16000, codec=None, **keys):
    """For each cell its `[samples, channels]`, or the reason for its rejection."""
    rows = batch(cells)
    column = fields(codec or SAMPLES[rate], **keys).columns(rows, {})["x"]
    return [rows.rejected[row][0] if row in rows.rejected else samples for row, samples in enumerate(column)]


def reason(cell, **keys):
    [result] = decode([cell], **keys)
    return result if isinstance(result, str) else None


def lossy_file(name, samples):
    if name == "vorbis":
        return audio_file(samples, 48000, "OGG", "VORBIS")
    return ffmpeg_file(samples, 48000, *LOSSY[name])


def stereo(samples):
    return np.stack([sound(samples, 1), sound(samples, 2)], axis=1)


@pytest.fixture
def small_chunks(monkeypatch):
    """A few seconds of audio then behave as hours do."""
    for module in ("ffmpeg", "recording", "wav"):
        monkeypatch.setattr(f"converters.audio.{module}.CHUNK_SAMPLES", 10_000)
    monkeypatch.setattr(short_flac, "MAX_VALUES", 0)
    monkeypatch.setattr("converters.audio.recording._HELD_VALUES", 30_000)
    monkeypatch.setattr("converters.audio.waiting.GROUP_BYTES", 50_000)
    monkeypatch.setattr(decoding, "_SEGMENTS_PER_THREAD", 3)


@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        *(("WAV", each) for each in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")),
        *(("FLAC", each) for each in ("PCM_S8", "PCM_16", "PCM_24")),
        *((each, "PCM_16") for each in ("RF64", "W64", "WAVEX", "AIFF", "AU", "CAF", "NIST")),
        ("NIST", "ULAW"),
    ],
)
def test_lossless_files_give_the_bits_of_libsndfile_and_scipy(format, subtype):
    for channels, rate in ((1, 16000), (2, 22050), (3, 8000)):
        data = audio_file(np.stack([sound(5001, seed) for seed in range(channels)], 1), rate, format, subtype)
        mono = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(axis=1)
        np.testing.assert_array_equal(decode([data])[0][:, 0], scipy.signal.resample_poly(mono, 16000, rate))


@pytest.mark.parametrize("rate", [16000, 11025, 12000, 22000, 192_000])
def test_usual_files_are_read_without_ffmpeg_to_the_same_bits(rate, tmp_path):
    files = [ffmpeg_file(stereo(9000), rate, "flac", "flac"), ffmpeg_file(sound(99), rate, "wav", "pcm_s16le")]
    for length, subtype, level in ((1, "PCM_16", 0.6), (5000, "PCM_24", 0.6), (200_000, "PCM_16", 0)):
        soundfile.write(file := io.BytesIO(), stereo(length), rate, subtype, format="FLAC", compression_level=level)
        files.append(file.getvalue())
    direct = 0
    for data in files:
        (path := tmp_path / "clip").write_bytes(data)
        recording = segments.open_recording(str(path), 1 << 30)
        found = np.concatenate(list(recording.read(0, None)), axis=1).T
        np.testing.assert_array_equal(found, soundfile.read(path, dtype="float32", always_2d=True)[0])
        direct += isinstance(recording, ArrayRecording | WavRecording)
        recording.close()
    assert direct == len(files) or rate > 48000  # there frames may be longer, and predictors of a higher order


@pytest.mark.parametrize("name", [*LOSSY, "vorbis"])
def test_a_lossy_file_is_whole(name):
    original = sound(48000) * (np.arange(48000) < 3000)  # so quiet that Vorbis fits one page
    [samples] = decode([lossy_file(name, original)], 48000)
    delay = 1024 if name == "aac" else 0  # a bare AAC stream cannot tell of its encoder's delay
    assert 0 <= len(samples) - delay - 48000 < (1024 if name == "aac" else 1)
    assert scipy.signal.correlate(samples[:6000, 0], original[:3000], "valid").argmax() == delay


def test_a_header_never_shortens_a_clip():
    loud_then_quiet = np.concatenate([sound(16000), np.zeros(64000, np.float32)])
    mp3 = audio_file(loud_then_quiet, 16000, "MP3")
    second_frame = mp3.index(mp3[:2], 100)
    assert b"Xing" in mp3[:second_frame]
    assert 80000 <= len(decode([mp3[second_frame:]])[0]) < 83000
    for size in (b"\xff" * 4, bytes(4)):  # as written to a pipe
        wav = bytearray(audio_file(sound(500), 16000))
        wav[4:8] = wav[40:44] = size
        assert len(decode([bytes(wav)])[0]) == 500
    for stated in (0, 1000):
        flac = bytearray(audio_file(sound(9000), 16000, "FLAC"))
        flac[22:26] = stated.to_bytes(4)
        assert len(decode([bytes(flac)])[0]) == 9000


@pytest.mark.parametrize("format", ["MP3", "FLAC"])
def test_tags_around_a_file_change_nothing(format):
    data = audio_file(sound(20000), 16000, format)
    before, after = b"ID3\3\0\0\0\0\1\0" + bytes(128), b"TAG" + b"title".ljust(125, b"\0")
    ape = b"\4\0\0\0\0\0\0\0Title\0abcd" + b"APETAGEX" + struct.pack("<IIII", 2000, 50, 1, 0) + bytes(8)
    endings = [after, ape, ape + after, bytes(700), bytes(20_000)]
    endings += [b"LYRICSBEGININD0000200000021LYRICS200" + after] if format == "MP3" else []
    padded = [before + bytes(5000) + data] if format == "MP3" else []
    plain, *tagged = decode([data, *padded, *(before + data + ending for ending in endings)])
    for each in tagged:
        np.testing.assert_array_equal(each, plain)


@pytest.mark.parametrize("name", ["WAV", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "vorbis", *LOSSY, "piped mp3"])
def test_a_cut_file_is_rejected(name):
    samples = sound(100_000)
    if name == "m4a":
        data = ffmpeg_file(samples, 48000, *LOSSY[name], movflags="frag_keyframe+empty_moov")
    elif name == "piped mp3":
        data = ffmpeg_file(samples, 48000, *LOSSY["mp3"], write_xing="0")
    else:
        data = audio_file(samples, 48000, name) if name.isupper() else lossy_file(name, samples)
    assert reason(data) is None
    assert decode([data[: int(share * len(data)) | 1] for share in (0.3, 0.6, 0.95)]) == ["bad_audio"] * 3


def test_a_file_cut_between_frames_is_rejected():
    flac, mp3, opus = audio_file(sound(20000), format="FLAC"), *(lossy_file(n, sound(150_000)) for n in ("mp3", "opus"))
    cut = [flac[: flac.index(b"\xff\xf8\xc7\x08\x02")], mp3[: -20 * 192], opus[: opus.rindex(b"OggS")]]
    assert decode(cut) == ["bad_audio"] * 3


@pytest.mark.parametrize("codec", ["aac", "libopus"])
@pytest.mark.parametrize("length", [9_990, 20_001, 29_000])
def test_an_mp4_has_the_length_that_it_states(codec, length, small_chunks):
    assert len(decode([ffmpeg_file(sound(length), 48000, "mp4", codec)], 48000)[0]) == length


@pytest.mark.parametrize("options", [{}, {"live": "1"}], ids=["with a duration", "as a browser records it"])
def test_a_webm_with_a_zeroed_stretch_is_rejected(options):
    data = ffmpeg_file(sound(6 * 48000), 48000, *LOSSY["webm"], cluster_time_limit="1000", **options)
    damaged = [data[:12288] + bytes(4096) + data[16384:], data[: len(data) // 3].ljust(len(data), b"\0")]
    assert reason(data) is None and decode(damaged) == ["bad_audio"] * 2


@pytest.mark.parametrize("name", ["opus", "vorbis"])
def test_an_ogg_without_its_first_audio_page_is_rejected(name):
    data = lossy_file(name, sound(4 * 48000))
    first, second = [each.start() for each in re.finditer(b"OggS\0", data)][2:4]
    flipped = data[: second - 9] + bytes([data[second - 9] ^ 1]) + data[second - 8 :]
    assert (
        decode([flipped, data[:first] + data[second:], data[: first + 99] + data[first + 900 :]]) == ["bad_audio"] * 3
    )


def test_levels_are_measured_beside_the_codes(small_chunks):
    tone = np.sin(2 * np.pi * 1000 * np.arange(32000) / 16000)
    clips = [0.5 * tone, 1e-4 * tone, (3 * tone).clip(-1, 1), 0.5 * (3 * tone).clip(-1, 1)]
    files = [audio_file(each, 16000) for each in clips]
    rows = batch([*files, audio_file(soundfile.read(io.BytesIO(files[0]))[0], 16000, "FLAC"), None])
    fields(LOUDNESS).columns(rows, {})
    *levels, as_flac, null = rows.levels["x"]
    assert [each.is_silent for each in levels] == [False, True, False, False]
    assert [each.is_clipped for each in levels] == [False, False, True, True]
    assert levels[0][:4] == pytest.approx((2, 0.5, 0.5 / 2**0.5, 0), abs=1e-4) and null is None
    whole = measure(soundfile.read(io.BytesIO(files[0]), dtype="float32")[0], 16000)
    assert as_flac.digest == levels[0].digest == whole.digest != levels[1].digest


def test_damage_never_shifts_or_changes_a_segment(small_chunks):
    flac = bytearray(audio_file(sound(100_000), format="FLAC"))
    flac[50_000] ^= 1
    assert reason(bytes(flac)) == reason(Clip(bytes(flac), 2, 1)) == "bad_audio"
    whole = lossy_file("opus", sound(6 * 48000))
    opus = bytearray(whole)
    opus[len(opus) // 2] ^= 1
    damaged = bytes(opus)
    before, after, everything = decode([Clip(damaged, 0.1, 0.5), Clip(damaged, 4.2, 0.5), damaged], 48000)
    np.testing.assert_array_equal(before, decoded_by_packets(whole)[4800:28800])
    assert after == everything == "bad_audio"


@pytest.mark.parametrize("name", ["WAV", "FLAC", "vorbis", *LOSSY])
def test_segments_are_slices_of_the_whole_in_any_order(name, tmp_path, small_chunks, monkeypatch):
    samples = stereo(4 * 48000)
    data = audio_file(samples, 48000, name) if name.isupper() else lossy_file(name, samples)
    whole = soundfile.read(io.BytesIO(data), dtype="float32")[0] if name.isupper() else decoded_by_packets(data)
    end = len(samples) if name == "m4a" else None  # PyAV's plain loop keeps the encoder's padding
    (path := tmp_path / "a:b'c.bin").write_bytes(data)
    rng = np.random.default_rng(0)
    spans = [(int(start), int(rng.integers(1, 40_000))) for start in rng.integers(0, 150_000, 12)]
    clips = [Clip(str(path), start / 48000, count / 48000, row % 2) for row, (start, count) in enumerate(spans)]
    opened, open_path = [], segments._open_path
    monkeypatch.setattr(segments, "_open_path", lambda path: opened.append(path) or open_path(path))
    audio = fields(SAMPLES[48000])
    batches = audio.ahead(enumerate([batch(clips[:7]), batch(clips[7:])]))
    found = [samples for _, rows in batches for samples in audio.columns(rows, {})["x"]]
    assert opened == [str(path)]
    for row, (start, count) in enumerate(spans):
        np.testing.assert_array_equal(found[row][:, 0], whole[start : start + count, row % 2])
    np.testing.assert_array_equal(decode([Clip(str(path), 3.5)], 48000, channel=(0, 1))[0], whole[168_000:end])


def test_channels_are_averaged_picked_or_kept():
    samples = stereo(500)
    data = audio_file(samples, 16000, subtype="FLOAT")
    cells = [data, memoryview(data), {"bytes": data, "path": "a.wav"}, {"array": samples.T, "sampling_rate": 16000}]
    assert all(map(is_audio, cells))
    mean = samples.mean(axis=1, keepdims=True)
    for channel, expected in ((None, mean), (1, samples[:, 1:]), ((1, 0), samples[:, ::-1])):
        for found in decode(cells, channel=channel):
            np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(decode([Clip(data, channel=1)], channel=0)[0], samples[:, 1:])
    assert reason(data, channel=2) == reason(Clip(data, channel=1), channel=1) == "no_such_channel"
    assert is_audio("M4A") and not any(map(is_audio, ["codes.npy", b"\x93NUMPY", {"text": "a.wav"}, 3]))


SECOND = audio_file(sound(8000), 8000, "FLAC")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (b"", "bad_audio"),
        (b"no audio at all" * 9, "bad_audio"),
        (b"JDA1 is no record", "bad_audio"),
        (audio_file(sound(10), rate=7), "bad_audio"),
        (audio_file(sound(0)), "empty_audio"),
        (audio_file(np.array([0, np.nan]), subtype="FLOAT"), "non_finite_audio"),
        (audio_file(9000 * sound(99), subtype="FLOAT"), "audio_out_of_range"),
        ({"array": 9000 * sound(99), "sampling_rate": 8000}, "audio_out_of_range"),
        ({"array": 3 * sound(99), "sampling_rate": 8000.0}, None),
        (audio_file(sound(30000)), "audio_too_large"),
        (audio_file(np.zeros(480001), 8000, "FLAC"), "audio_too_long"),
        ({"bytes": None, "path": "elsewhere.wav"}, "audio_not_embedded"),
        (__file__, "audio_not_embedded"),
        ({"array": [1, 20000], "sampling_rate": 8000}, "bad_audio"),
        ({"array": [0.5]}, "bad_audio"),
        (Clip(__file__ + ".wav"), "audio_missing"),
        (Clip(os.path.dirname(__file__)), "audio_missing"),
        (Clip(SECOND, 0.5, 0.51), None),
        (Clip(SECOND, 0.5, 0.6), "bad_segment"),
        (Clip(SECOND, 1.0), "bad_segment"),
        (Clip(SECOND, 5000, 1), "bad_segment"),
        (Clip(SECOND, -0.1, 0.5), "bad_segment"),
        (Clip(SECOND, 0, float("nan")), "bad_segment"),
        (Clip(SECOND, 0.5, 0), "empty_audio"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_bad_clips_are_rejected_by_name(cell, expected):
    assert reason(cell, codec=LOUDNESS, codec_options={"max_clip_bytes": 50000}) == expected


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_damaged_header_gives_samples_or_a_rejection(format):
    rng, cells = np.random.default_rng(0), []
    whole = np.frombuffer(audio_file(sound(2000), format=format), np.uint8)
    for _ in range(40):
        data = whole.copy()
        data[rng.integers(0, 120, 2)] = rng.integers(0, 256, 2)
        cells.append(data.tobytes())
    assert all(isinstance(each, str) or (np.isfinite(each).all() and len(each)) for each in decode(cells))


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    requests = []

    class Counting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(audio_file(sound(20000), format="MP3"))
    with http.server.HTTPServer(("127.0.0.1", 0), Counting) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        playlists = ["ffconcat version 1.0\nfile other.mp3\n"] + [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n"
            for name in (tmp_path / "other.mp3", f"http://127.0.0.1:{server.server_port}/a.mp3")
        ]
        (tmp_path / "list.m3u8").write_text(playlists[1])
        found = decode([*(each.encode() for each in playlists), Clip(str(tmp_path / "list.m3u8"))])
        server.shutdown()
    assert found == ["bad_audio"] * 4 and not requests


def test_memory_does_not_follow_the_recording(tmp_path, small_chunks):
    (path := tmp_path / "long.wav").write_bytes(audio_file(np.tile(sound(8000), 400), 8000))
    clips = [Clip(str(path), start, 2.0) for start in range(0, 400, 2)]
    decode(clips[:1], codec=LOUDNESS)
    tracemalloc.start()
    results = decode(clips, codec=LOUDNESS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(each) for each in results] == [160] * 200
    assert peak < 400 * 8000 * 4 / 6


def test_the_next_batch_is_decoded_while_the_codec_works(monkeypatch):
    opened, open_recording = threading.Semaphore(0), decoding.open_recording
    monkeypatch.setattr(decoding, "open_recording", lambda *args: opened.release() or open_recording(*args))
    encode = Samples.encode

    def waits_for_both(self, waveforms):
        assert opened.acquire(timeout=20) and opened.acquire(timeout=20)
        return encode(self, waveforms)

    monkeypatch.setattr(Samples, "encode", waits_for_both)
    audio = fields(SAMPLES[16000])
    batches = audio.ahead(enumerate([batch([SECOND]), batch([SECOND])]))
    assert len(audio.columns(next(batches)[1], {})["x"][0]) == 16000
    batches.close()


def test_a_failing_codec_leaves_no_thread_or_file(tmp_path, monkeypatch, small_chunks):
    (path := tmp_path / "a.flac").write_bytes(SECOND)
    gc.collect()
    before = threading.active_count(), len(os.listdir("/dev/fd"))
    monkeypatch.setattr(Samples, "encode", lambda self, waveforms: time.sleep(0.05) or [])
    with pytest.raises(ConfigError, match="gave 0 results"):
        decode([Clip(str(path), start / 100) for start in range(50)])
    assert (threading.active_count(), len(os.listdir("/dev/fd"))) == before


def test_known_and_rejected_rows_are_not_opened():
    rows, earlier = batch([b"junk", b"junk", SECOND, None]), np.ones((1, 1))
    rows.reject(0, "empty_text", "")
    column = fields(SAMPLES[16000]).columns(rows, {"x": [None, earlier, None, None]})["x"]
    assert column[0] is None and column[1] is earlier and len(column[2]) == 16000 and column[3] is None
    assert rows.rejected == {0: ("empty_text", "")}


def test_an_unknown_codec_or_option_is_named():
    with pytest.raises(ConfigError, match="cannot import 'no_such_module:Codec'"):
        decode([b""], codec="no_such_module:Codec")
    with pytest.raises(ConfigError, match="Did you mean 'device'"):
        fields(LOUDNESS, codec_options={"devise": "cpu"})
