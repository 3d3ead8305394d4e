"""Loads a tokenizer in the one form that a dataset stores and identifies it by."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from jaxdata.errors import ConfigError
from jaxdata.fields import TokenizerInfo
from jaxdata.store.format.manifest import checksum

BYTES = "bytes"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_IN_ORDER = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LLAMAS = ("llama", None)
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_USUAL_UNKNOWN = ("<unk>", "[UNK]")
_USUAL_SPECIALS = (*_USUAL_EOS, *_USUAL_UNKNOWN, "<s>", "<bos>", "[BOS]", "<pad>", "[PAD]")


class LoadedTokenizer(NamedTuple):
    """A tokenizer without truncation and padding, its description for the manifest, and the JSON of its copy."""

    tokenizer: Tokenizer
    info: TokenizerInfo
    json: bytes

    @property
    def added_tokens(self) -> list[AddedToken]:
        return list(self.tokenizer.get_added_tokens_decoder().values())


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> LoadedTokenizer:
    """Loads from a hub name, a folder, a tokenizer.json, a vocabulary file, or `bytes` for UTF-8 bytes.

    ```python
    tokenizer, info, _ = load_tokenizer("openai-community/gpt2")
    ```

    As in transformers, the settings beside a tokenizer.json add their tokens to it.
    """
    name = os.fspath(name_or_path)
    tokenizer, settings = (_bytes(), {}) if name == BYTES else _load(name)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    text = tokenizer.to_str().encode()
    prefix, suffix = _surround(tokenizer)
    eos = _eos(tokenizer, settings)
    info = TokenizerInfo(name=name, identity=checksum(text), eos=eos, prefix=prefix, suffix=suffix)
    return LoadedTokenizer(tokenizer, info, text)


def vocabulary_size(tokenizer: Tokenizer) -> int:
    """One more than the greatest id, added tokens included."""
    return max(tokenizer.get_vocab().values(), default=0) + 1


def same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether two tokenizers have one model, and no id that stands for another token in each.

    They may still treat spaces differently, and one may have more added tokens.
    """

    def model(tokenizer: Tokenizer) -> tuple[dict[str, int], Any]:
        return tokenizer.get_vocab(with_added_tokens=False), json.loads(tokenizer.to_str())["model"].get("merges")

    pairs = {*one.get_vocab().items(), *other.get_vocab().items()}
    return model(one) == model(other) and len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})


def model_file(name: str, file: str) -> str | None:
    """The text of a file that lies beside a tokenizer, in its folder or on the hub. None if there is no such file."""
    if name == BYTES:
        return None
    if os.path.exists(name):
        path = Path(name, file) if os.path.isdir(name) else Path(name).parent / file
        return path.read_text("utf-8-sig") if path.is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    # Naming the tokenizer's commit keeps all files of one version, and spares a request once they are cached.
    loaded = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
    commit = Path(loaded).parent.name if isinstance(loaded, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit)).read_text("utf-8-sig")
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client has no common base for its errors
        raise ConfigError(f"Cannot fetch {file} of {name}: {_first_line(error)} Give a local copy.") from None


def model_json(name: str, file: str) -> dict[str, Any]:
    """Like `model_file`, for a file that holds a JSON object. It is empty if there is no such file."""
    try:
        return dict(json.loads(model_file(name, file) or "{}"))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {file} of the tokenizer {name}: {error}. Expected a JSON object.") from None


def tokenizer_settings(name: str) -> dict[str, Any]:
    """What transformers keeps beside a tokenizer.json."""
    return model_json(name, "special_tokens_map.json") | model_json(name, "tokenizer_config.json")


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The spellings of the tokens that a tokenizer's settings name, by keys such as `bos_token`."""
    spellings = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
    return {key: value for key, value in spellings.items() if isinstance(value, str)}


def _bytes() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _load(name: str) -> tuple[Tokenizer, dict[str, Any]]:
    file = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
    file = file if os.path.exists(name) else _download(name)
    settings = tokenizer_settings(name) if file.name == "tokenizer.json" else {}
    try:
        if file.suffix.lower() != ".json":
            return _from_vocabulary(file.read_text("utf-8-sig").removesuffix("\n").split("\n")), settings
        text = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        if not re.search(rb'"model"\s*:\s*\{', text):
            return _from_vocabulary(json.loads(text)), settings
        tokenizer = Tokenizer.from_buffer(text)
        _add_tokens(tokenizer, settings)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise ConfigError(
            f"Cannot load the tokenizer {file}: {error}. Expected a tokenizer.json, or a vocabulary: "
            "one token a line, a JSON list of tokens, or a JSON mapping of tokens to ids."
        ) from None
    _treat_spaces_as_its_class(tokenizer, settings, name)
    return tokenizer, settings


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ConfigError(
            f"The tokenizer {name!r} is no file or folder, and the Hugging Face hub gave no tokenizer.json for it: "
            f"{_first_line(error)} Check the name, or give a local copy."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_tokens(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Adds the tokens that only the settings list, in the order in which transformers numbers them."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for _, keys in sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda pair: int(pair[0])):
        token = AddedToken(keys["content"], **{flag: keys[flag] for flag in _FLAGS if flag in keys})
        if token.content not in known or repr(token) != repr(known[token.content]):
            known[token.content] = token
            tokenizer.add_tokens([token])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = named_tokens(settings)
    in_order = [*(named[key] for key in _NAMED_IN_ORDER if key in named), *named.values()]
    specials = [*in_order, *map(_spelling, extra.values() if isinstance(extra, dict) else extra)]
    tokenizer.add_special_tokens([each for each in dict.fromkeys(specials) if each and each not in known])


def _treat_spaces_as_its_class(tokenizer: Tokenizer, settings: Mapping[str, Any], name: str) -> None:
    """Older files of T5 and Llama make a token of some spaces, for which those classes of transformers make none."""
    family = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if family == "T5Tokenizer" and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer])
    prepends_space = tokenizer.pre_tokenizer is None and "Prepend" in repr(tokenizer.normalizer)
    # Other models, such as Phi-3, name Llama's class too, and transformers takes their files as they are.
    if family == "LlamaTokenizer" and prepends_space and model_json(name, "config.json").get("model_type") in _LLAMAS:
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _from_vocabulary(value: Any) -> Tokenizer:
    """Characters and inline tags. Without an unknown token among them, any other character is an error."""
    ids = value if isinstance(value, dict) else {token: number for number, token in enumerate(value)}
    if len(ids) != len(value) or len(set(ids.values())) != len(ids) or not ids:
        raise ValueError("it is empty, or lists a token or an id twice")
    if not all(isinstance(token, str) and type(n) is int and 0 <= n < 1 << 24 for token, n in ids.items()):
        raise ValueError("its tokens are not all text, or its ids not all integers from 0")
    if sum(len(token) == 1 for token in ids) * 20 < len(ids) - 1000:
        raise ValueError("it holds word pieces, not characters; give the tokenizer.json that goes with it")
    unknown = next((token for token in _USUAL_UNKNOWN if token in ids), "<unk>")
    tokenizer = Tokenizer(models.BPE(ids, [], unk_token=unknown))
    tags = [token for token in sorted(ids, key=ids.__getitem__) if len(token) > 1]
    tokenizer.add_tokens([AddedToken(tag, special=tag in _USUAL_SPECIALS, normalized=False) for tag in tags])
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _surround(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after a text."""
    probe = Tokenizer(models.WordLevel({"x": (1 << 32) - 1}, "x"))
    if tokenizer.post_processor is not None:
        probe.post_processor = tokenizer.post_processor
    ids = probe.encode("x").ids
    place = ids.index((1 << 32) - 1)
    return tuple(ids[:place]), tuple(ids[place + 1 :])


def _eos(tokenizer: Tokenizer, settings: dict[str, Any]) -> int | None:
    """The one that its settings name. GPT-2's name none, so then it is the special token of a usual spelling."""
    if named := named_tokens(settings).get("eos_token"):
        return tokenizer.token_to_id(named)
    specials = {
        token.content: number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special
    }
    return next((specials[token] for token in _USUAL_EOS if token in specials), None)
