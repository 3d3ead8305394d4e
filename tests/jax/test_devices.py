import itertools

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxdata
from tests.fixtures import clips, write
from tests.runs import assert_same, pipeline


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("devices"), clips(700))


def sharding(*spec):
    devices = np.array(jax.devices())[[5, 0, 3, 6, 1, 7, 2, 4]].reshape(2, 2, 2)
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("data", "fsdp", "model")), jax.P(*spec))


@pytest.mark.parametrize("mode", ["pack", "bucket"])
@pytest.mark.parametrize(
    ("spec", "microbatches"),
    [
        ((), None),
        (("data",), None),
        ((("data", "fsdp"), "model"), None),
        ((("model", "data", "fsdp"), None, None), None),
        ((None, ("data", "fsdp")), 2),
        (("data", "fsdp", "model"), 2),
    ],
)
def test_device_batches_are_the_global_batches_on_any_sharding(path, mode, spec, microbatches):
    run = pipeline(path, mode=mode, rows=8, length=512, random_key=True)
    batches = list(run.device_batches(sharding(*spec), microbatches=microbatches))
    assert len(batches) == run.num_steps
    for step, batch in enumerate(batches):
        expected = run.batch_at(step)
        if microbatches:
            expected = {name: array.reshape(microbatches, -1, *array.shape[1:]) for name, array in expected.items()}
        assert_same(batch, expected)
        assert batch["labels"].sharding == sharding(*spec)
        assert batch["random_key"].sharding == sharding(*spec[: 2 if microbatches else 1])


def test_memory_that_a_device_array_aliases_is_not_reused(path):
    run = pipeline(path, rows=8, length=1024, epochs=8)
    kept = [batch["labels"] for batch in run.device_batches(sharding("data"))]
    for step, labels in enumerate(kept):
        np.testing.assert_array_equal(labels, run.batch_at(step)["labels"])


def test_a_batch_that_the_mesh_does_not_divide_is_refused(path):
    with pytest.raises(jaxdata.ConfigError, match=r"shape \(6, 256\) does not divide"):
        pipeline(path, rows=6).device_batches(sharding(("data", "fsdp")))
    with pytest.raises(jaxdata.ConfigError, match="4 microbatches"):
        pipeline(path, rows=6).device_batches(sharding(), microbatches=4)


def training(seed):
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def test_one_call_saves_and_one_restores_model_optimizer_and_iterator(tmp_path, path):
    run, (model, optimizer), (other, other_optimizer) = pipeline(path), training(0), training(1)
    iterator = iter(run.device_batches(sharding("data")).map(lambda batch: batch))
    assert jaxdata.jax.restore(tmp_path, iterator, model) is None
    for _ in itertools.islice(iterator, 3):
        optimizer.update(model, nnx.grad(lambda model: model(np.ones(2)).sum())(model))
    jaxdata.jax.save(tmp_path, iterator, model, optimizer=optimizer)
    with pytest.raises(jaxdata.ConfigError, match="step 3 already"):
        jaxdata.jax.save(tmp_path, iterator, model)

    before = np.array(other.layers[0].kernel)
    with pytest.raises(jaxdata.StateError, match="seed"):
        jaxdata.jax.restore(tmp_path, iter(pipeline(path, seed=1).host_batches()), other)
    np.testing.assert_array_equal(other.layers[0].kernel, before)

    resumed = iter(run.host_batches())
    assert jaxdata.jax.restore(tmp_path, resumed, other, optimizer=other_optimizer) == 3 == other_optimizer.step[...]
    assert_same(next(resumed), next(iterator))
    np.testing.assert_array_equal(other(np.ones((9, 2))), model(np.ones((9, 2))))
    assert pipeline(path, rows=8).change(jaxdata.jax.saved_state(tmp_path)).first_step == 3
    with pytest.raises(jaxdata.ConfigError, match="no latent_statistics"):
        jaxdata.jax.saved_statistics(tmp_path)


def test_latent_statistics_travel_in_the_checkpoint(tmp_path):
    rows = [{"id": str(i), "latents": [[i, 0.1]]} for i in range(9)]
    run = pipeline(
        write(tmp_path / "data", rows, {"latents": {"kind": "latents", "width": 2}}),
        layout={"name": "latent", "text": None},
    )
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        jaxdata.jax.save(manager, iter(run.host_batches()), jaxdata.jax.Normalizer(run.statistics), step=7)
    statistics = jaxdata.jax.saved_statistics(tmp_path / "checkpoints")
    assert statistics.to_json() == run.statistics.to_json()
    module = jaxdata.jax.Normalizer(jaxdata.layouts.LatentStats(np.zeros(2), np.ones(2)))
    assert jaxdata.jax.restore(tmp_path / "checkpoints", None, module) == 7
    np.testing.assert_array_equal(module.mean[...], np.float32([4, 0.1]))


@pytest.mark.parametrize(
    ("transformed", "step"),
    [
        (lambda batches: batches, 1),
        (lambda batches: batches.map(dict), 1),
        (lambda batches: batches.seed(0).random_map(lambda batch, rng: batch).apply([]).map(dict), 1),
        (lambda batches: batches.map_with_index(lambda index, batch: batch), 1),
        (lambda batches: batches.batch(3).map(lambda three: jax.tree.map(lambda array: array[0], three)), 3),
    ],
)
def test_orbax_v1_saves_the_iterator_in_one_file(tmp_path, path, transformed, step):
    from orbax.checkpoint import v1

    run = pipeline(path)
    iterator, resumed = iter(transformed(run.host_batches(0, 2))), iter(transformed(run.host_batches()))
    next(iterator)
    v1.save_checkpointables(tmp_path / "1", {"data": iterator})
    assert [file.name for file in (tmp_path / "1" / "data").iterdir()] == ["state.json"]
    v1.load_checkpointables(tmp_path / "1", {"data": resumed})
    assert_same(next(resumed), run.batch_at(step))


def test_a_mapped_iterator_loads_what_was_saved_in_grains_way(tmp_path, path):
    from orbax.checkpoint import v1

    run = pipeline(path)
    iterator, resumed = iter(grain.IterDataset.map(run.host_batches(), dict)), iter(run.host_batches().map(dict))
    next(iterator)
    v1.save_checkpointables(tmp_path / "1", {"data": iterator})
    assert [file.name for file in (tmp_path / "1" / "data").iterdir()] == ["process_0-of-1.json"]
    v1.load_checkpointables(tmp_path / "1", {"data": resumed})
    assert_same(next(resumed), run.batch_at(1))


def test_batches_go_to_the_memory_that_the_sharding_names(path):
    run = pipeline(path, random_key=True)
    batch = next(iter(run.device_batches(sharding("data", "model").with_memory_kind("pinned_host"))))
    shards = [shard.data for array in batch.values() for shard in array.addressable_shards]
    assert {array.sharding.memory_kind for array in (*batch.values(), *shards)} == {"pinned_host"}
    with jax.transfer_guard("disallow"):
        assert next(iter(run.device_batches(sharding("data"), threads=0))).keys() == batch.keys()
    assert_same(batch, run.batch_at(0))


def test_a_tpu_slice_is_refused_whole_batches_whenever_jax_starts(path, monkeypatch):
    """There, JAX has several processes without `jax.distributed.initialize`, and tells once its devices are up."""
    run, started = pipeline(path), []
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    monkeypatch.setattr(jax._src.xla_bridge, "backends_are_initialized", lambda: bool(started))
    batches = iter(run.host_batches())
    next(batches)
    started.append(True)
    for attempt in (run.host_batches, batches.__next__):
        with pytest.raises(jaxdata.ConfigError, match="4 processes, and each would get the same rows"):
            attempt()
    assert_same(next(iter(run.host_batches(0, 1))), run.batch_at(0))


def test_device_batches_change_their_shape_with_the_stages(tmp_path):
    config = {"sources": [write(tmp_path, clips(300))], "layout": "higgs_v3", "batch": {"rows": 4, "length": 128}}
    pipeline = jaxdata.Pipeline.from_config(config | {"stages": [{"step": 2, "batch": {"rows": 8, "length": 256}}]})
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("data", "sequence")), jax.P(None, "data", "sequence"))
    batches = [batch["labels"] for batch in pipeline.device_batches(sharding, microbatches=2)]
    assert [each.shape[:3] for each in batches[:3]] == [(2, 2, 128), (2, 2, 128), (2, 4, 256)]
    for step, labels in enumerate(batches):
        np.testing.assert_array_equal(np.concatenate(np.asarray(labels)), pipeline.batch_at(step)["labels"])
