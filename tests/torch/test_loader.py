import copy
import gc
import io
import itertools
import json
import signal
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import jaxdata
from jaxdata.torch import Loader, attention_mask
from tests import fixtures
from tests.torch import support
from tests.torch.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def ctrl_c():
    """A test run that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def after(loader, steps):
    list(itertools.islice(loader, steps))
    return loader


def test_batches_are_the_pipelines_with_int64_for_int32(pipeline, expected):
    loader = Loader(pipeline)
    batches = list(loader)
    assert_same(batches, expected)
    assert len(loader) == len(expected) > 10
    assert {name: each.dtype for name, each in batches[0].items()} == {
        name: torch.bool if name == "audio_mask" else torch.int64 for name in expected[0]
    }
    assert all(each.is_contiguous() for each in batches[0].values())


def test_bfloat16_values_and_keys_become_types_that_torch_computes_with(latents):
    pipeline = jaxdata.Pipeline.from_config(latents)
    batch, arrays = next(iter(Loader(pipeline))), pipeline.batch_at(0)
    kinds = {"latents": torch.bfloat16, "voice": torch.float32, "age": torch.int64, "random_key": torch.int64}
    assert {name: batch[name].dtype for name in kinds} == kinds
    assert_same([batch | {"latents": batch["latents"].float()}], [arrays | {"latents": np.float32(arrays["latents"])}])


def test_a_view_of_a_tensor_keeps_its_buffer_from_being_reused(clips):
    pipeline = support.speech(clips, rows=2, length=1024, epochs=12)
    kept = [batch["labels"][1, 5:] for batch in Loader(pipeline, threads=0)]
    assert_same([{"x": each} for each in kept], [{"x": each["labels"][1, 5:]} for each in pipeline.host_batches()])


def test_other_devices_get_a_plain_copy(pipeline):
    assert {each.device.type for each in next(iter(Loader(pipeline, device="meta"))).values()} == {"meta"}


def test_a_state_from_any_step_continues_on_another_number_of_ranks(pipeline, expected):
    loader = Loader(pipeline)
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader), loader.state_dict()]
    assert [state["step"] for state in states] == [*range(len(expected) + 1), len(expected)]
    for state in states:
        halves = [Loader(pipeline, rank=rank, world_size=2) for rank in range(2)]
        for half in halves:
            half.load_state_dict(json.loads(json.dumps(state)))
            assert half.state_dict() == state
        joined = [{name: torch.cat([a[name], b[name]]) for name in a} for a, b in zip(*halves, strict=True)]
        assert_same(joined, expected[state["step"] :])


def test_a_state_goes_from_jax_to_torch_and_back(pipeline, expected):
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    under_jax = iter(pipeline.device_batches(sharding))
    batches = list(itertools.islice(under_jax, 3))
    loader = Loader(pipeline)
    loader.load_state_dict(under_jax.get_state())
    batches += itertools.islice(loader, 4)
    under_jax.set_state(loader.state_dict())
    assert_same([*batches, *under_jax], expected)


def test_a_state_loads_with_weights_only(pipeline):
    state, file = after(Loader(pipeline), 2).state_dict(), io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


def test_a_distributed_checkpoint_keeps_the_whole_state_of_a_changed_run(clips, pipeline, tmp_path):
    wider = support.speech(clips, rows=6, epochs=2)
    changed = wider.change(after(Loader(pipeline), 3).state_dict())
    saved, loader = after(Loader(changed), 2), Loader(wider)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert loader.state_dict() == saved.state_dict()
    assert len(loader) == changed.num_steps == wider.num_steps != support.speech(clips, rows=6, epochs=2).num_steps
    assert_same(loader, support.numpy_batches(changed)[2:])


def test_a_distributed_checkpoint_of_another_seed_is_refused(clips, pipeline, tmp_path):
    dcp.save({"loader": after(Loader(support.speech(clips, epochs=2, seed=7)), 2)}, checkpoint_id=tmp_path)
    with pytest.raises(jaxdata.StateError, match="seed is 7 in the state and 0 here"):
        dcp.load({"loader": Loader(pipeline)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("edit", [{"step": 5}, {"json": "{"}, {"json": "[]"}, {"json": None}])
def test_a_damaged_state_is_refused_and_changes_nothing(pipeline, edit):
    loader = after(Loader(pipeline), 2)
    state = loader.state_dict()
    with pytest.raises(jaxdata.StateError, match="damaged"):
        loader.load_state_dict(state | edit)
    assert loader.state_dict() == state


def test_a_loaded_state_outlasts_a_peek_and_later_passes_are_whole(pipeline, expected, caplog):
    loader = Loader(pipeline)
    loader.load_state_dict(after(Loader(pipeline), 5).state_dict())
    assert_same([next(iter(loader))], expected[5:6])
    assert_same(loader, expected[5:])
    assert not caplog.text
    assert_same(loader, expected)
    assert "gives the same batches again" in caplog.text


def test_a_state_loaded_inside_the_loop_rolls_it_back(pipeline, expected):
    loader, state, batches = Loader(pipeline), after(Loader(pipeline), 2).state_dict(), []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 6:
            loader.load_state_dict(state)
    assert_same(batches, expected[:6] + expected[2:])


def test_a_copy_of_a_loader_is_independent(pipeline, expected):
    loader = Loader(pipeline)
    loader.load_state_dict(after(Loader(pipeline), 5).state_dict())
    assert_same(copy.deepcopy(loader), expected[5:])
    assert loader.state_dict()["step"] == 5


def test_an_endless_loader_has_no_len(clips):
    with pytest.raises(TypeError, match="never ends"):
        len(Loader(support.speech(clips, epochs=None)))


@pytest.mark.parametrize("how", ["break", "raise", "interrupt"])
def test_leaving_the_loop_leaves_no_thread_and_keeps_the_state(clips, how, ctrl_c):
    loader, before = Loader(support.speech(clips, epochs=None)), set(threading.enumerate())
    gc.disable()
    try:
        for step, _ in enumerate(loader):
            assert set(threading.enumerate()) > before
            if step == 3 and how == "break":
                break
            if step == 3 and how == "raise":
                raise ZeroDivisionError
            if step == 3:
                ctrl_c()
                time.sleep(5)
    except (ZeroDivisionError, KeyboardInterrupt):
        assert set(threading.enumerate()) <= before
    finally:
        gc.enable()
    assert set(threading.enumerate()) <= before
    assert loader.state_dict()["step"] == 4


def test_ctrl_c_during_the_wait_for_a_batch_leaves_no_thread_and_loses_nothing(pipeline, expected, ctrl_c):
    loader, before = Loader(pipeline, threads=1, prefetch=1), set(threading.enumerate())
    presses = [ctrl_c]

    def slow(batch):
        while presses:
            time.sleep(0.2)
            presses.pop()()
        return batch

    loader.convention = slow
    batches = iter(loader)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert set(threading.enumerate()) <= before
    assert_same(batches, expected)


def test_a_failed_batch_is_not_skipped(tmp_path):
    pipeline = support.speech(fixtures.write(tmp_path, fixtures.clips(30)))
    expected, loader = support.numpy_batches(support.speech(str(tmp_path))), Loader(pipeline)
    part = next(path for path in Path(tmp_path).rglob("*record*") if path.is_file())
    part.rename(away := tmp_path / "away")
    batches = iter(loader)
    with pytest.raises(jaxdata.DataError, match=part.name):
        next(batches)
    assert loader.state_dict()["step"] == 0
    away.rename(part)
    assert_same(batches, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "`rank` with `world_size`"),
        ({"rank": 0, "world_size": 3}, "multiple of 3"),
        ({"rank": 2, "world_size": 2}, "found 2 and 2"),
        ({"data_dims": "dp"}, "Pass that as `mesh`"),
        ({"convention": "hugging_face"}, "Did you mean 'huggingface'"),
        ({"convention": "huggingface"}, "this layout gives text_ids, audio_codes"),
    ],
)
def test_wrong_arguments_are_refused_at_once(pipeline, options, message):
    with pytest.raises(jaxdata.ConfigError, match=message):
        Loader(pipeline, **options)


def test_the_loader_starts_no_jax_backend_and_jaxdata_works_without_torch(text):
    script = f"""
import sys, pytest
sys.modules["torch"] = None
import jaxdata, jaxdata.conventions
pipeline = jaxdata.Pipeline.from_config({support.text_config(text)})
list(pipeline.host_batches().map(jaxdata.conventions.HuggingFace(pipeline)))
with pytest.raises(jaxdata.Error, match=r"jaxdata.torch."):
    jaxdata.torch
del sys.modules["torch"]
loader = jaxdata.torch.Loader(pipeline)
loader.load_state_dict(loader.state_dict())
print(len(list(loader)) == len(loader), "transformers" in sys.modules)
"""
    # Starting a backend fails where JAX_PLATFORMS names none that exists.
    assert support.python("-c", script, JAX_PLATFORMS="absent").split() == ["True", "False"]


@pytest.mark.parametrize("causal", [True, False])
def test_masks_keep_segments_apart_and_give_every_query_a_key(causal):
    segments = np.array([[1, 1, 2, 2, 2, 0, 0], [0] * 7, [1, 2, 3, 4, 5, 6, 7]])
    expected = [
        [[[a == b and (k <= q or not causal) for k, b in enumerate(r)] for q, a in enumerate(r)]] for r in segments
    ]
    for mask in attention_mask(torch.tensor(segments), causal), jaxdata.jax.attention_mask(segments, causal):
        assert np.asarray(mask).dtype == bool
        assert mask.tolist() == expected
        assert np.asarray(mask).any(axis=-1).all()


def test_a_loader_goes_through_stages_and_resumes_in_one_on_ranks_that_suit_only_the_rest(text):
    stages = [{"step": 2, "batch": {"rows": 4}}, {"step": 4, "batch": {"length": 64}}]
    pipeline = jaxdata.Pipeline.from_config(support.text_config(text, stages=stages))
    batches = list(Loader(pipeline))
    assert [tuple(batch["inputs"].shape) for batch in batches[:5]] == [(6, 32)] * 2 + [(4, 32)] * 2 + [(4, 64)]
    assert_same(batches, map(pipeline.batch_at, range(len(Loader(pipeline)))))
    list(itertools.islice(first := Loader(pipeline), 3))
    (resumed := Loader(pipeline, rank=3, world_size=4)).load_state_dict(first.state_dict())
    assert_same(resumed, [{name: each[3:] for name, each in batch.items()} for batch in batches[3:]])
