"""Finding a model's chat template, and the names of the special tokens that it uses."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxdata.errors import ConfigError
from jaxdata.fields import TokenizerInfo
from jaxdata.store.format.tokenizer import BYTES


class ChatSettings(NamedTuple):
    templates: dict[str, str]
    """By name: `default`, and for some models `tool_use`. Empty if the model has none."""
    tokens: dict[str, str]
    """Such as `bos_token`."""
    prefix: tuple[int, ...]
    """With `eos`, the ids round a prompt and its completion, where those are plain text."""
    eos: int | None


def load_settings(tokenizer: str, info: TokenizerInfo, chat_template: str | None) -> ChatSettings:
    """From the files beside a tokenizer. `chat_template`, a file or the template itself, replaces the model's."""
    config: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        config |= json.loads(_beside(tokenizer, file) or "{}")
    spellings = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    tokens = {key: value for key, value in spellings.items() if key.endswith("_token") and isinstance(value, str)}
    if chat_template is not None:
        found: Any = _given(chat_template)
    else:
        found = _beside(tokenizer, "chat_template.jinja") or config.get("chat_template")
    named = found if isinstance(found, list) else [{"name": "default", "template": found}]
    return ChatSettings(
        {each["name"]: each["template"] for each in named if each["template"]}, tokens, info.prefix, info.eos
    )


def _given(chat_template: str) -> str:
    if "{{" in chat_template or "{%" in chat_template:
        return chat_template
    try:
        return Path(chat_template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"chat_template: expected a Jinja template or its file. {error}.") from None


def _beside(tokenizer: str, file: str) -> str | None:
    if tokenizer == BYTES:
        return None
    if os.path.exists(tokenizer):
        path = Path(tokenizer, file) if os.path.isdir(tokenizer) else Path(tokenizer).with_name(file)
        return path.read_text("utf-8-sig") if path.is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    # Naming the tokenizer's commit keeps all files of one version, and spares a request once they are cached.
    loaded = huggingface_hub.try_to_load_from_cache(tokenizer, "tokenizer.json")
    commit = Path(loaded).parent.name if isinstance(loaded, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(tokenizer, file, revision=commit)).read_text("utf-8-sig")
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client has no common base for its errors
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot fetch {file} of {tokenizer}: {cause} Give a local copy of the tokenizer.") from None
