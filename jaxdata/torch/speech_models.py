"""transformers' CSM and Moshi, made to take the batches of the presets `csm` and `moshi` as they are."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from jaxdata.errors import ConfigError
from jaxdata.layouts import IGNORED

Model = TypeVar("Model", bound=torch.nn.Module)
Batch = dict[str, torch.Tensor]

_ABSENT = -1
"""In a `moshi` batch, the value of a stream that has nothing at a frame."""


def adapt(model: Model) -> Model:
    """Lets `model(**batch)` give the loss of a batch, and returns the same model.

    ```python
    model = adapt(CsmForConditionalGeneration.from_pretrained("sesame/csm-1b"))
    model(**next(iter(Loader(pipeline)))).loss.backward()
    ```

    A batch is known by its `segment_ids`. Other calls, `generate` and saved checkpoints stay as they were.
    """
    known = [_STEPS[each.__name__] for each in type(model).__mro__ if each.__name__ in _STEPS]
    if not known:
        raise ConfigError(f"`adapt` takes a {' or a '.join(_STEPS)}, found {type(model).__name__}.")
    step, own_forward = known[0], type(model).forward

    @functools.wraps(own_forward)  # `generate` decides by the signature what it passes
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return step(self, keywords) if "segment_ids" in keywords else own_forward(self, *arguments, **keywords)

    model.forward = types.MethodType(forward, model)
    model.adapted_by_jaxdata = True
    model.accepts_loss_kwargs = False  # the loss is a sum of two means, so the Trainer must average the batches itself
    return model


def is_adapted(model: torch.nn.Module) -> bool:
    return getattr(model, "adapted_by_jaxdata", False)


def _csm(model: Any, batch: Batch) -> Any:
    """The model would encode waveforms itself, and takes stored codes only as embeddings."""
    if (found := batch["frame_codes"].shape[2]) != (expected := model.config.num_codebooks):
        raise ConfigError(
            f"The model has {expected} codebooks, and the batch has {found}. Convert the audio with "
            f"`fields.codes.codebooks={expected}`."
        )
    frames = model.backbone_model.embed_tokens(batch["frame_codes"].clamp(min=0))
    embeddings = torch.where(batch["audio_mask"][..., None], frames, model.embed_text_tokens(batch["input_ids"]))
    labels = batch["labels"].clone()
    if is_blank := bool((labels == IGNORED).all()):  # a rank whose rows are all padding must still take the step
        labels[0, -1] = 0
    # Without a mask or a cache, transformers keeps apart the stretches in which the positions count from 0.
    outputs = type(model).forward(
        model, inputs_embeds=embeddings, position_ids=batch["positions"], labels=labels, use_cache=False
    )
    if is_blank:
        outputs.loss = 0 * outputs.loss
    return outputs


def _moshi(model: Any, batch: Batch) -> Any:
    """Delays and shifts the streams as `generate` does. The model's own `forward` does neither to its inputs, so
    there the depth decoder would see the codes that it is to predict.
    """
    from transformers.models.moshi.modeling_moshi import MoshiConditionalGenerationOutputWithPast

    codebooks, config = model.config.num_codebooks, model.config
    if "attention_mask" not in batch:
        raise ConfigError("Moshi takes one call to a row, and this batch is packed. Set `batch.mode` to `pad`.")
    if batch["codes"].shape[2] != 1 + 2 * codebooks:
        found = (batch["codes"].shape[2] - 1) // 2
        raise ConfigError(f"The model has {codebooks} codebooks to a speaker, and the layout's `codebooks` is {found}.")

    starts = batch["codes"].new_tensor([config.vocab_size, *[config.audio_vocab_size] * (2 * codebooks)])
    is_late = torch.tensor([False, *([False] + [True] * (codebooks - 1)) * 2], device=starts.device)
    streams = torch.where(is_late, _one_later(batch["codes"], starts), batch["codes"])
    labels = torch.where(is_late[: 1 + codebooks], _one_later(batch["labels"], IGNORED), batch["labels"])
    labels = labels.masked_fill(~batch["attention_mask"][..., None], IGNORED)

    tables = [model.decoder.get_input_embeddings(), *model.embed_tokens]
    inputs = zip(tables, _one_later(streams, starts).unbind(2), strict=True)
    embeddings = sum(table(ids.clamp(min=0)) * (ids != _ABSENT)[..., None] for table, ids in inputs)
    text = model.decoder(inputs_embeds=embeddings, use_cache=False)  # no frame looks at the padding after it

    # Within a frame, each codebook follows from the text token and the codebooks before it.
    frames = batch["attention_mask"].clone()
    frames[0, 0] = True  # also in a batch of padding alone
    known = torch.where(streams == _ABSENT, starts, streams)[frames][:, :codebooks]
    audio = model.depth_decoder(
        input_ids=known,
        last_hidden_state=text.last_hidden_state[frames][:, None],
        attention_mask=torch.ones_like(known),
        use_cache=False,
    )
    depth_loss = _mean_loss(audio.logits, labels[frames][:, 1:])
    loss = _mean_loss(text.logits, labels[..., 0]) + depth_loss
    return MoshiConditionalGenerationOutputWithPast(
        loss=loss, logits=text.logits, depth_loss=depth_loss, audio_logits=audio.logits
    )


def _one_later(streams: torch.Tensor, first: torch.Tensor | int) -> torch.Tensor:
    """`[rows, frames, streams]`, moved by one frame."""
    moved = streams.roll(1, dims=1)
    moved[:, 0] = first
    return moved


def _mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """0 where there is no label."""
    total = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return total / (labels != IGNORED).sum().clamp(min=1)


_STEPS: dict[str, Callable[[Any, Batch], Any]] = {
    "CsmForConditionalGeneration": _csm,
    "MoshiForConditionalGeneration": _moshi,
}
