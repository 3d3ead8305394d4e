"""The torch edge: a loader of tensors, a map-style dataset, attention masks, and a Hugging Face trainer."""

from typing import Any

from jaxdata.errors import require

require("torch", "torch")

from jaxdata.torch.examples import Examples  # noqa: E402
from jaxdata.torch.loader import Loader  # noqa: E402
from jaxdata.torch.masks import attention_mask, block_mask, cumulative_lengths  # noqa: E402
from jaxdata.torch.pairs import pair_log_probs  # noqa: E402
from jaxdata.torch.speech_models import adapt  # noqa: E402

__all__ = ["Examples", "Loader", "adapt", "attention_mask", "block_mask", "cumulative_lengths", "pair_log_probs"]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # only its users need transformers
        from jaxdata.torch.trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'jaxdata.torch' has no attribute {name!r}")
