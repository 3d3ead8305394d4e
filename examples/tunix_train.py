"""Trains a small Qwen3 with Tunix's PeftTrainer. Run it again with more steps to continue at the next batch.

    python examples/tunix_train.py CONFIG.yaml --output checkpoints --steps 100 --vocabulary 50257

The config may have any layout of tokens, such as `text`, `kani` or `orpheus`. To fine-tune a released model, load it
with `tunix.models.qwen3.params.create_model_from_safe_tensors` in place of `small_model`.
"""

import argparse
from pathlib import Path

import grain
import jax
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import hooks, peft_trainer, utils

import jaxdata
from jaxdata.conventions import MaxText
from jaxdata.jax import attention_mask


class ResumingTrainer(peft_trainer.PeftTrainer, hooks.DataHooks):
    """Keeps the iterator's state in each checkpoint. Tunix alone would read every earlier batch again to skip it."""

    def train_on(self, batches: grain.DatasetIterator) -> None:
        self.batches = batches
        if self.train_steps:
            batches.set_state(self._restored_custom_metadata["jaxdata"])
        self.with_data_hooks(self)
        self.train([])

    def load_next_train_batch(self, train_ctx: object) -> dict | None:
        # Tunix takes a batch before it looks at `max_steps`. The last checkpoint would count that one as used.
        return next(self.batches, None) if self.train_steps < self.config.max_steps else None

    def load_next_eval_batch(self, train_ctx: object) -> None:
        return None

    def custom_checkpoint_metadata(self) -> dict:
        return {"jaxdata": self.batches.get_state()}

    def close(self) -> None:
        # Tunix's own last checkpoint has no metadata.
        self.checkpoint_manager.wait()
        if (self.checkpoint_manager.latest_step() or 0) < self.train_steps:
            metadata = self.custom_checkpoint_metadata()
            self.checkpoint_manager.save(
                self.train_steps, self.model, self.optimizer, force=True, custom_metadata=metadata
            )
            self.checkpoint_manager.wait()
        super().close()


def packed_loss(model: qwen3.Qwen3, batch: dict) -> utils.LossOutput:
    segments, has_loss = batch["inputs_segmentation"], batch["targets_segmentation"] != 0
    logits, _ = model(
        batch["inputs"], batch["inputs_position"], None, attention_mask(segments)[:, 0], segment_ids=segments
    )
    total = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).sum(where=has_loss)
    return utils.LossOutput(utils.WeightedMetric(total, has_loss.sum()), aux_metrics={})


def small_model(vocabulary: int, mesh: jax.sharding.Mesh) -> qwen3.Qwen3:
    sizes = {"num_layers": 1, "embed_dim": 32, "hidden_dim": 64, "num_heads": 2, "num_kv_heads": 2, "head_dim": 16}
    config = qwen3.ModelConfig(vocab_size=vocabulary, rope_theta=10_000, norm_eps=1e-6, **sizes)
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    return model


def print_losses(trainer: ResumingTrainer, first: int) -> None:
    if trainer.train_steps > first:
        for step, loss in enumerate(trainer.metrics_logger.get_metric_history("", "loss", "train"), first):
            print(f"step {step} loss {loss:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100, help="stop and save before this step")
    parser.add_argument("--vocabulary", type=int, default=50257)
    args = parser.parse_args()

    pipeline = jaxdata.Pipeline.from_config(args.config)
    mesh = jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    batches = pipeline.device_batches(jax.NamedSharding(mesh, jax.P("fsdp"))).map(MaxText(pipeline))
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=args.steps, max_steps=args.steps, checkpoint_root_directory=str(args.output.resolve())
    )
    with mesh:  # Tunix's models look for the mesh here
        trainer = ResumingTrainer(small_model(args.vocabulary, mesh), optax.adamw(3e-3), config)
        first = trainer.train_steps
        trainer.with_loss_fn(packed_loss).with_gen_model_input_fn(lambda batch: {"batch": batch})
        trainer.train_on(iter(batches))
    print_losses(trainer, first)


if __name__ == "__main__":
    main()
