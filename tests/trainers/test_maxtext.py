import importlib.util
import json

import pytest

import jaxdata

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("maxtext"), reason="run by `make test-trainers`")

MODEL = """
base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2 head_dim=16
vocab_size=64 attention=dot_product dtype=float32 learning_rate=0.01 learning_rate_schedule_steps=8
sharding_tolerance=1.0
"""
ON_THIS_MACHINE_ALONE = """
hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false enable_goodput_recording=false
monitor_goodput=false enable_gcp_goodput_metrics=false monitor_step_time_deviation=false
enable_gcp_step_deviation_metrics=false log_config=false jax_cache_dir=
"""


@pytest.fixture
def train(config, run_example, tmp_path):
    def train(name, steps, devices, *more, rows=4):
        """By step, the loss and the number of targets."""
        metrics = tmp_path / f"{name}-{steps}.jsonl"
        own = [
            f"run_name={name}",
            f"steps={steps}",
            f"per_device_batch_size={rows // devices}",
            f"metrics_file={metrics}",
        ]
        settings = [*MODEL.split(), *ON_THIS_MACHINE_ALONE.split(), f"base_output_directory={tmp_path}", *own, *more]
        run_example("maxtext_train.py", config, *settings, devices=devices)
        lines = map(json.loads, metrics.read_text().splitlines())
        return {int(line["step"]): (line["learning/loss"], line["learning/total_weights"]) for line in lines}

    return train


def test_maxtext_goes_through_a_change_of_rows_and_length(config, train):
    stages = [{"step": 3, "batch": {"rows": 2, "length": 256}}]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"stages": stages}))
    steps = train("staged", 3, 2) | train("staged", 6, 2, "max_target_length=256", rows=2)
    pipeline = jaxdata.Pipeline.from_config(config)
    expected = {step: (pipeline.batch_at(step)["targets"] != -100).sum() for step in range(6)}
    assert {step: targets for step, (_, targets) in steps.items()} == expected


def test_maxtext_stops_on_two_devices_and_resumes_on_four_with_the_same_losses(config, train):
    whole, before, after = train("whole", 8, devices=2), train("broken", 3, devices=2), train("broken", 8, devices=4)
    assert (list(before), list(after)) == ([0, 1, 2], [3, 4, 5, 6, 7])
    pipeline = jaxdata.Pipeline.from_config(config)
    for step, (loss, targets) in (before | after).items():
        assert loss == pytest.approx(whole[step][0], abs=1e-4)
        assert targets == (pipeline.batch_at(step)["targets"] != -100).sum()
    assert whole[7][0] < whole[0][0]
