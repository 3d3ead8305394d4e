"""Crops, pieces, truncation and speeds: fields stay aligned in time, and nothing is cut that must stay whole."""

import collections

import numpy as np
import pytest

import converters
import jaxdata
from jaxdata.fields import join_loss
from jaxdata.plan.window import gather
from tests.fixtures import write
from tests.runs import all_segments, pipeline, unpack

RATE = 8000
TEXT = {"text": {"kind": "tokens"}}
CODES = {"codes": "codes", "pattern": "parallel"}
SIDE = {"parts": [{"audio": "audio"}], "arrays": {"wav": "audio"}, "length": RATE}
VOCODER = {"parts": [CODES], "sides": {"wav": SIDE}}


def recordings(path, frame_rate, seconds=(1, 0.5, 0.05)):
    """Each sample and each frame tells its own place."""
    rows = [
        {
            "id": str(number),
            "audio": {"array": np.arange(round(length * RATE), dtype="f") / 2**15, "sampling_rate": RATE},
            "codes": np.arange(round(length * (frame_rate or 100)))[:, None],
        }
        for number, length in enumerate(seconds)
    ]
    codes = {"kind": "codes", "codebook_size": 128, "axes": "frames_first", "frame_rate": frame_rate}
    fields = {"audio": {"kind": "audio", "sample_rate": RATE}, "codes": codes}
    converters.convert({"source": iter(rows), "output": path, "id": "id", "fields": fields, "workers": 1})
    return str(path)


@pytest.fixture(scope="module", params=[100, 60])
def vocoder_data(request, tmp_path_factory):
    return recordings(tmp_path_factory.mktemp("vocoder") / "data", request.param), RATE / request.param


def stretches(run):
    """Each example's id, frames and samples."""
    for segment, arrays in unpack(run, {"wav": "wav"}):
        yield segment.id, arrays["audio_codes"][:, 0], np.rint(arrays["wav"].ravel() * 2**15).astype(int)


@pytest.mark.parametrize("crop", ["frames", "seconds"])
def test_a_crop_takes_the_same_moments_of_codes_and_waveform(vocoder_data, crop):
    path, hop = vocoder_data
    crop = {"frames": 12} if crop == "frames" else {"seconds": 12.5 * hop / RATE}
    found = list(stretches(pipeline(path, layout=VOCODER, mode="pad", length=12, crop=crop, epochs=6)))
    for id, frames, samples in found:
        assert len(frames) == (12 if id != "2" else round(400 / hop))
        assert samples[0] == round(frames[0] * hop) and len(samples) == round(len(frames) * hop)
    assert len({frames[0] for _, frames, _ in found}) > 5


def test_pieces_of_codes_and_waveform_begin_together_and_hold_all_of_both(vocoder_data):
    path, hop = vocoder_data
    heard = collections.defaultdict(list)
    for id, frames, samples in stretches(pipeline(path, layout=VOCODER, mode="pad", length=7, too_long="split")):
        assert samples[0] == round(frames[0] * hop) and samples[-1] + 1 == round((frames[-1] + 1) * hop)
        heard[id] += samples.tolist()
    assert {id: sorted(samples) for id, samples in heard.items()} == {
        str(number): list(range(count)) for number, count in enumerate([8000, 4000, 400])
    }


def test_a_piece_also_fits_the_side(vocoder_data):
    path, hop = vocoder_data
    run = pipeline(path, layout=VOCODER, mode="pad", length=50, too_long="split", batch={"side_lengths": {"wav": 1000}})
    assert max(len(frames) for _, frames, _ in stretches(run)) == int(1000 / hop)


def test_fields_without_a_common_clock_are_not_cropped(tmp_path):
    path = recordings(tmp_path / "data", None)
    with pytest.raises(jaxdata.ConfigError, match=r"'codes'.*has no frame rate"):
        pipeline(path, layout=VOCODER, crop=10)
    with pytest.raises(jaxdata.ConfigError, match=r"crop.seconds.*no frame rate"):
        pipeline(path, layout={"parts": [CODES]}, crop={"seconds": 1})


def test_each_piece_has_a_random_key_of_its_own(vocoder_data):
    run = pipeline(vocoder_data[0], layout={"parts": [CODES]}, mode="pad", length=5, too_long="split", random_key=True)
    keys = [tuple(arrays["random_key"]) for _, arrays in unpack(run)]
    assert len(set(keys)) == len(keys) > 15


@pytest.mark.parametrize("config", [{}, {"crop": 1000}, {"too_long": "split"}])
def test_a_speed_gives_its_length_and_the_example_still_fits(vocoder_data, config):
    config = config | {"layout": "waveform", "mode": "pad", "length": 1000 if config else 10_000, "epochs": 8}
    run = pipeline(vocoder_data[0], augment={"speed": [0.8, 1, 1.1]}, **config)
    plan = run.run.planner
    steps = list(plan.steps(plan.first))
    planned = gather(steps, [np.arange(4)] * len(steps)).examples
    reads = plan.sources[0].reads(planned)
    stored, lengths = reads.stored_sizes[:, 0], planned.lengths[:, 0]
    assert set(reads.speeds) == {0.8, 1, 1.1} and (lengths == np.ceil((stored / reads.speeds).round(6))).all()
    assert lengths.max() == config["length"]
    if "crop" in config:
        assert (lengths[planned.record < 2] == 1000).all()
    else:
        assert stored.sum() == 8 * 12_400


def test_a_speed_is_refused_beside_codes_and_where_the_slowest_does_not_fit(vocoder_data):
    with pytest.raises(jaxdata.ConfigError, match=r"`augment.speed` needs"):
        pipeline(vocoder_data[0], layout=VOCODER, augment={"speed": 0.9})
    with pytest.raises(jaxdata.ConfigError, match="takes 10000 positions"):
        pipeline(vocoder_data[0], layout="waveform", length=RATE, augment={"speed": [0.8, 1]})


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    web = [{"id": f"web{length}", "text": np.arange(length)} for length in (5, 11, 30)]
    chat = join_loss(np.arange(30), np.arange(30) >= 20)
    chats = [{"id": "long", "text": chat}, {"id": "short", "text": chat[-11:]}]
    return write(folder / "web", web, TEXT), write(folder / "chats", chats, {"text": TEXT["text"] | {"has_loss": True}})


def test_truncation_keeps_the_beginning_and_counts_what_it_cuts(texts, caplog):
    run = pipeline(texts[0], layout="text", length=10, too_long="truncate")
    found = {segment.id: arrays["targets"].tolist() for segment, arrays in unpack(run)}
    assert found == {"web5": [1, 2, 3, 4], "web11": list(range(1, 11)), "web30": list(range(1, 11))}
    assert run.left_out == [{"truncated": 1, "truncated_positions": 19}] and "truncated" in caplog.text


def test_a_chat_is_not_cut_from_its_prompt_and_each_source_has_its_own_rule(texts):
    web, chats = texts
    with pytest.raises(jaxdata.ConfigError, match=r"'long'.*A chat is not split"):
        pipeline(web, chats, layout="text", length=10, too_long="split")
    with pytest.raises(jaxdata.ConfigError, match="holds chats"):
        pipeline(chats, layout="text", mode="stream")
    run = pipeline(web, {"path": chats, "too_long": "skip"}, layout="text", length=10, too_long="split")
    assert sorted(each.id for each in all_segments(run)) == ["short", "web11", "web30", "web30", "web30", "web5"]
