"""The Hugging Face `Trainer`, fed by a loader whose state travels in its checkpoints."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from jaxdata.conventions import TRL, HuggingFace, HuggingFacePadded, MaxText
from jaxdata.errors import ConfigError, StateError, require
from jaxdata.torch.isolation import Batch, Trial
from jaxdata.torch.loader import Loader
from jaxdata.torch.speech_models import is_adapted

require("transformers", "trainer")
require("accelerate", "trainer")

import transformers  # noqa: E402

_KEY = "jaxdata"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that takes a `Loader` as `train_dataset` or `eval_dataset`, and resumes exactly.

    ```python
    loader = Loader(pipeline, device=arguments.device, convention="huggingface")
    Trainer(model, arguments, train_dataset=loader).train(resume_from_checkpoint=True)
    ```

    The pipeline decides the batches, so the arguments for batch sizes, collators and workers have no effect on them,
    and arguments that would go through the loader twice are refused. The loader's state is in `trainer_state.json`.

    Before its first step, the model is tried on two packed documents. One that mixes them, as LFM2 and Mamba do, is
    refused, and trains rightly with `convention="huggingface_padded"`. If a subclass has its own `compute_loss` and
    takes packed batches without a Hugging Face convention, the trial runs through that method, on the first batch with
    two documents in a row. It then catches a forgotten mask too.
    """

    mixes_documents: bool | None = None
    """What the trial has found. Set it to False to train without the trial."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._eval_loader: Loader | None = None
        self._batches_in_update = 0
        if is_adapted(self.model):  # Moshi's signature names other labels, and without labels there is no `eval_loss`
            self.label_names = ["labels"]
        if isinstance(self.train_dataset, Loader):
            self.args.ignore_data_skip = True
            self.add_callback(_KeepState(self.train_dataset))

    def get_train_dataloader(self) -> Any:
        dataset = self.train_dataset
        return self._checked(dataset) if isinstance(dataset, Loader) else super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        self._eval_loader = self._checked(dataset) if isinstance(dataset, Loader) else None
        return super().get_eval_dataloader(eval_dataset) if self._eval_loader is None else self._eval_loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._eval_loader = self._checked(test_dataset) if isinstance(test_dataset, Loader) else None
        return super().get_test_dataloader(test_dataset) if self._eval_loader is None else self._eval_loader

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        """The batches of one update. A short last one is filled up at its front with empty batches, which do nothing.

        A resumed Trainer counts batches from 0 again. Older releases then miss the end, and drop that update.
        """
        batches, labels = super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        self._batches_in_update = len(batches)
        if batches and isinstance(self.train_dataset, Loader):
            batches = [{}] * (num_batches - len(batches)) + batches
        return batches, labels

    def training_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if not inputs:
            self.current_gradient_accumulation_steps = self._batches_in_update
            return torch.zeros((), device=self.args.device)
        self._refuse_mixing(model, inputs, self.train_dataset)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        self._refuse_mixing(model, inputs, self._eval_loader)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _refuse_mixing(self, model: Any, batch: Batch, loader: Any) -> None:
        """The trial waits for a step, since only then is the model wrapped, sharded and on its device."""
        if not isinstance(loader, Loader) or isinstance(loader.convention, HuggingFacePadded | TRL):
            return  # these conventions give each document a row
        if isinstance(loader.convention, HuggingFace):
            remedy = 'Make the loader with `convention="huggingface_padded"`: the same steps, a row for each document.'
        elif loader.pipeline.description.packed:
            remedy = (
                "Mask attention by the segment ids. For a convolution or a recurrent layer, set `batch.mode` to "
                "`bucket` or `pad`, which give each document a row."
            )
        else:
            return
        if self.mixes_documents is None:
            self.mixes_documents = self._try_model(model, self._prepare_inputs(batch), loader)
        if self.mixes_documents:
            raise ConfigError(
                f"{type(self.model).__name__} mixes packed documents: changing one changed the outputs of the next. "
                f"{remedy} If the mixing is meant, set `trainer.mixes_documents = False`."
            )

    def _try_model(self, model: Any, batch: Batch, loader: Loader) -> bool | None:
        """All ranks run the trial together, as a sharded model needs, and come to one verdict."""
        if isinstance(loader.convention, HuggingFace):
            trial = Trial.for_hugging_face(batch)
        elif isinstance(loader.convention, MaxText):
            trial = Trial.for_maxtext(batch)
        else:
            trial = Trial.for_layout(batch, loader.pipeline.description)
        if not self._on_any_rank(trial.has_two_documents):
            return None

        def run(batch: Batch) -> tuple[torch.Tensor, Any]:
            # Each pass draws the same noise, and the run's own random numbers stay as they were.
            devices = [] if self.args.device.type == "cpu" else [self.args.device]
            same_noise = torch.random.fork_rng(devices, device_type=self.args.device.type if devices else "cuda")
            with same_noise, torch.no_grad(), self.compute_loss_context_manager():
                result = self.compute_loss(model, batch, return_outputs=True)
            loss, outputs = result if isinstance(result, tuple) else (result, None)
            return loss, outputs.get("logits") if isinstance(outputs, Mapping) else outputs

        half_precision = self.args.bf16 or self.args.fp16 or any(each.element_size() < 4 for each in model.parameters())
        was_training = model.training
        model.eval()
        verdict = trial.mixes(run, precision=0.03 if half_precision else 1e-5)
        model.train(was_training)
        mixes, keeps_apart = self._on_any_rank(verdict is True), self._on_any_rank(verdict is False)
        return mixes if mixes or keeps_apart else None

    def _on_any_rank(self, fact: bool) -> bool:
        return bool(self.accelerator.gather(torch.tensor([int(fact)], device=self.args.device)).any())

    def _checked(self, loader: Loader) -> Loader:
        """Hugging Face models take any keyword, so one that knows nothing of `segment_ids` would not object to them."""
        own_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        model = self.accelerator.unwrap_model(self.model)
        takes_segments = is_adapted(model) or "segment_ids" in inspect.signature(model.forward).parameters
        if not (isinstance(loader.convention, HuggingFace) or own_loss or takes_segments):
            raise ConfigError(
                f"{type(self.model).__name__} takes no `segment_ids`, so it would attend across documents or shift the "
                'labels twice. Make the loader with `convention="huggingface"`, or for CSM and Moshi, call '
                "`jaxdata.torch.adapt(model)`."
            )
        return loader


class _KeepState(transformers.TrainerCallback):
    """Keeps the state in trainer_state.json, so that no checkpoint is ever without it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._epoch_at_resume = loader, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.num_train_epochs > 1 and not self._loader.pipeline.endless:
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
        # Having skipped no data, the Trainer counts from 0.
        state.epoch = min(state.epoch + self._epoch_at_resume, 1.0)
        state.stateful_callbacks[_KEY] = self._loader.state_dict()
