"""Runs MaxText's own training loop on a jaxdata pipeline. Run it again with more steps to continue at the next batch.

    python examples/maxtext_train.py CONFIG.yaml run_name=speech base_output_directory=DIR steps=100

The config may have any layout of tokens, such as `text`, `kani` or `orpheus`. The arguments after it are MaxText's.
`batch.rows` must equal MaxText's global batch, and `batch.length` becomes its `max_target_length`.

MaxText compiles for one shape. Where `stages` change it, run once for each shape, with `steps` at that stage's end, its
`per_device_batch_size` and `max_target_length`, and the whole run's `learning_rate_schedule_steps`.
"""

import sys
from pathlib import Path

import grain
import jax
import maxtext
from absl import app
from maxtext.common import grain_utility
from maxtext.input_pipeline import input_pipeline_interface
from maxtext.trainers.pre_train import train
from maxtext.utils.sharding import get_input_data_sharding

import jaxdata
from jaxdata.conventions import MaxText


def main(arguments: list[str]) -> None:
    program, config_file, *maxtext_arguments = arguments
    pipeline = jaxdata.Pipeline.from_config(config_file)

    def create_data_iterator(config: object, mesh: jax.sharding.Mesh) -> tuple[grain.DatasetIterator, None]:
        expected = (config.global_batch_size_to_train_on, config.max_target_length)
        if expected not in pipeline.shapes or config.global_batch_size_to_load != expected[0]:
            raise SystemExit(f"MaxText trains on batches of {expected}, and {config_file} gives {pipeline.shapes}.")
        if pipeline.config.batch.mode == "bucket":
            raise SystemExit("MaxText compiles for one shape, and `batch.mode: bucket` gives several.")

        def checked(batch: dict) -> dict:
            # MaxText would take any other error for the end of the data, and save this batch as used.
            if (found := batch["inputs"].shape) != expected:
                raise SystemExit(f"A stage with batches of {found} has begun. End each run where a stage does.")
            return batch

        batches = pipeline.device_batches(get_input_data_sharding(config, mesh))
        return iter(batches.map(MaxText(pipeline)).map(checked)), None  # the second is for evaluation

    def for_restore(manager: object, step: int, iterator: grain.DatasetIterator, expansion: int) -> object:
        return grain_utility.GrainCheckpointable(iterator)

    # MaxText has no setting for either. Its own `for_restore` wants a file per process, and jaxdata saves one for all.
    input_pipeline_interface.create_data_iterator = create_data_iterator
    grain_utility.for_restore = for_restore

    settings = [
        "dataset_type=grain",  # only then does MaxText save and restore the iterator
        f"grain_train_files={config_file}",  # it asks for a value, and reads nothing from it
    ]
    if not any(each.startswith("max_target_length=") for each in maxtext_arguments):
        settings.append(f"max_target_length={pipeline.config.batch.length}")
    train.main([program, str(Path(maxtext.__file__).parent / "configs/base.yml"), *settings, *maxtext_arguments])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    app.run(main)
