"""The Hugging Face `Trainer`, fed by a loader whose state travels in its checkpoints."""

import inspect
from typing import Any

from jaxdata.conventions import HuggingFace
from jaxdata.errors import ConfigError, StateError, require
from jaxdata.torch.loader import Loader

require("transformers", "trainer")
require("accelerate", "trainer")

import transformers  # noqa: E402

_KEY = "jaxdata"


class Trainer(transformers.Trainer):
    """Takes `Loader(pipeline, convention="huggingface")` as `train_dataset`, and as `eval_dataset` too.

    The pipeline decides the batches, so the arguments for batch sizes, collators and workers have no effect on them.
    `resume_from_checkpoint` continues at the next batch and reads none of those before it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.train_dataset, Loader):
            self.args.ignore_data_skip = True
            self.add_callback(_KeepState(self.train_dataset))

    def get_train_dataloader(self) -> Any:
        dataset = self.train_dataset
        return self._checked(dataset) if isinstance(dataset, Loader) else super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._checked(dataset) if isinstance(dataset, Loader) else super().get_eval_dataloader(eval_dataset)

    def _checked(self, loader: Loader) -> Loader:
        """Hugging Face models take any keyword, so one that knows nothing of `segment_ids` would not object to them."""
        own_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        takes_segments = (
            "segment_ids" in inspect.signature(self.accelerator.unwrap_model(self.model).forward).parameters
        )
        if not (isinstance(loader.convention, HuggingFace) or own_loss or takes_segments):
            raise ConfigError(
                f"{type(self.model).__name__} takes no `segment_ids`, so it would attend across documents or shift the "
                'labels twice. Make the loader with `convention="huggingface"`.'
            )
        return loader


class _KeepState(transformers.TrainerCallback):
    """Keeps the state in trainer_state.json, so that no checkpoint is ever without it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._epoch_at_resume = loader, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.num_train_epochs > 1 and not self._loader.pipeline.run.planner.endless:
            raise ConfigError(
                f"The Trainer would go {state.num_train_epochs} times through the same {len(self._loader)} batches. "
                "Set `epochs` in the pipeline config (null never ends), with num_train_epochs=1 or `max_steps`."
            )
        self._epoch_at_resume = state.epoch or 0.0
        if state.global_step:
            if _KEY not in state.stateful_callbacks:
                raise StateError(
                    "The checkpoint holds no state of a jaxdata loader, so the data would start again. Resume from one "
                    "that jaxdata.torch.Trainer saved, or load only the model's weights and begin a new run."
                )
            self._loader.load_state_dict(state.stateful_callbacks[_KEY])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch += self._epoch_at_resume  # having skipped no data, the Trainer counts from 0
        state.stateful_callbacks[_KEY] = self._loader.state_dict()
