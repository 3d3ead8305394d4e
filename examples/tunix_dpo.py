"""Trains a small Qwen3 on preference pairs with Tunix's DPOTrainer. Run it again with more steps to continue.

    python examples/tunix_dpo.py CONFIG.yaml --output checkpoints --steps 100 --vocabulary 50257

The config has the layout `preference`, or another layout of tokens with a `pair`, and `batch.mode: pad`.
"""

import argparse
from pathlib import Path

import jax
import optax
from tunix.sft.dpo import dpo_trainer
from tunix_train import ResumingTrainer, print_losses, small_model

import jaxdata
from jaxdata.conventions import Tunix


class ResumingDpoTrainer(ResumingTrainer, dpo_trainer.DPOTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100, help="stop and save before this step")
    parser.add_argument("--vocabulary", type=int, default=50257)
    args = parser.parse_args()

    pipeline = jaxdata.Pipeline.from_config(args.config)
    batches = pipeline.host_batches(jax.process_index(), jax.process_count()).map(Tunix(pipeline))
    config = dpo_trainer.DPOTrainingConfig(
        eval_every_n_steps=args.steps, max_steps=args.steps, checkpoint_root_directory=str(args.output.resolve())
    )
    with jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2) as mesh:
        model, reference = small_model(args.vocabulary, mesh), small_model(args.vocabulary, mesh)
        trainer = ResumingDpoTrainer(model, reference, optax.adamw(3e-3), config)
        first = trainer.train_steps
        trainer.train_on(iter(batches))
    print_losses(trainer, first)


if __name__ == "__main__":
    main()
