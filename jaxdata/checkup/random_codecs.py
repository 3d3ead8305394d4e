"""Codecs with random weights. They take the same time as the released ones, and need no download."""

from pathlib import Path
from typing import Any

from jaxdata.errors import require

_CODEBOOKS = ("codebook.embed_sum", "codebook.embed")


def save_random_codec(folder: Path | str, model_type: str, seed: int = 0, **config: Any) -> str:
    """Saves a random codec, and returns its folder. `config` replaces keys of transformers' default config."""
    torch, transformers = require("torch", "codecs"), require("transformers", "codecs")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **config))
    for name, buffer in model.named_buffers():
        if name.endswith(_CODEBOOKS):  # these begin as zeros, and are drawn at the scale of the residuals
            buffer.copy_(0.05 * torch.nn.functional.normalize(torch.randn_like(buffer), dim=1))
    model.save_pretrained(folder)
    return str(folder)
