"""Finds a model's chat templates, and the names of the special tokens that they use."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxdata.errors import ConfigError
from jaxdata.store.format.tokenizer import LoadedTokenizer, model_file, model_json, named_tokens, tokenizer_settings

_USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
    "sep_token": ("[SEP]", "</s>"),
    "cls_token": ("[CLS]", "<s>"),
}
"""What the classes of transformers take where the settings are silent, as those of GPT-2 and XLM-R are."""
_CLASSES_WITHOUT_TOKENS = ("PreTrainedTokenizerFast", "TokenizersBackend")


class ChatSettings(NamedTuple):
    templates: dict[str, str]
    """By name: `default`, and for some models `tool_use`. Empty if the model has none."""
    tokens: dict[str, str]
    """Such as `bos_token`."""
    prefix: tuple[int, ...]
    """With `eos`, the ids round a prompt and its completion, where those are plain text."""
    eos: int | None


def load_settings(loaded: LoadedTokenizer, eos: int | None, chat_template: str | None, for_tools: bool) -> ChatSettings:
    """From the files beside a tokenizer. `chat_template`, a file or the template itself, replaces the model's."""
    config = tokenizer_settings(loaded.info.name)
    templates = _own_templates(loaded.info.name, config, for_tools) if chat_template is None else _given(chat_template)
    tokens = named_tokens(config)
    if config.get("tokenizer_class") not in _CLASSES_WITHOUT_TOKENS:
        specials = {each.content for each in loaded.added_tokens if each.special}
        for key, usual in _USUAL_TOKENS.items():
            is_wanted = key not in config and any(key in each for each in templates.values())
            if is_wanted and (token := next(filter(specials.__contains__, usual), None)):
                tokens[key] = token
    if eos is not None and eos != loaded.info.eos and (spelling := loaded.tokenizer.id_to_token(eos)):
        tokens["eos_token"] = spelling
    return ChatSettings(templates, tokens, loaded.info.prefix, eos)


def _own_templates(tokenizer: str, config: dict[str, Any], for_tools: bool) -> dict[str, str]:
    found = model_file(tokenizer, "chat_template.jinja") or config.get("chat_template")
    found = found or model_json(tokenizer, "chat_template.json").get("chat_template")  # a processor's
    named = {each["name"]: each["template"] for each in found} if isinstance(found, list) else {"default": found}
    if for_tools and (template := model_file(tokenizer, "additional_chat_templates/tool_use.jinja")):
        named["tool_use"] = template
    return {name: template for name, template in named.items() if template}


def _given(chat_template: str) -> dict[str, str]:
    if "{{" in chat_template or "{%" in chat_template:
        return {"default": chat_template}
    try:
        return {"default": Path(chat_template).read_text("utf-8-sig")}
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"chat_template: expected a Jinja template or its file. {error}.") from None
