"""A pretrained model's files, in a folder or on the Hugging Face Hub."""

import functools
import json
from pathlib import Path
from typing import Any

from jaxdata.checksums import file_checksum
from jaxdata.errors import ConfigError

_SNAC_WEIGHTS = "pytorch_model.bin"


class Checkpoint:
    """Only the config is fetched at first, so that a model of the wrong type costs no download."""

    def __init__(self, name: str, *, download: bool = True) -> None:
        self.name, self._download = name, download
        self.folder = Path(name) if Path(name).is_dir() else self._fetch("config.json").parent
        try:
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"codec: cannot read the config.json of {name}: {error}") from None
        self.model_type: str | None = "snac" if "vq_strides" in self.config else self.config.get("model_type")

    @functools.cached_property
    def weights(self) -> list[Path]:
        """SNAC's owners publish no safetensors, so theirs is the one other kind of file that is read."""
        pattern = _SNAC_WEIGHTS if self.model_type == "snac" else "*.safetensors"
        if not Path(self.name).is_dir():
            self._fetch(_SNAC_WEIGHTS if self.model_type == "snac" else "model.safetensors", self.folder.name)
        files = sorted(self.folder.glob(pattern))
        if not files:
            raise ConfigError(f"codec: expected the weights of {self.name} in {pattern}. No other file is loaded.")
        return files

    def identity(self) -> str:
        return file_checksum(self.folder / "config.json", *self.weights)

    def _fetch(self, file: str, commit: str | None = None) -> Path:
        """The hub's cache has a folder for each commit, named after it."""
        import huggingface_hub

        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, file, revision=commit, local_files_only=not self._download)
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise ConfigError(
                f"codec: {self.name!r} is no folder, and its {file} cannot be fetched from the hub: {cause}"
            ) from None
