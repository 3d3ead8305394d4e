"""Loading a tokenizer in the one form that a dataset stores and identifies it by."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models

from jaxdata.errors import ConfigError
from jaxdata.fields import TokenizerInfo
from jaxdata.store.format.manifest import checksum

BYTES = "bytes"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_USUAL_UNKNOWN = ("<unk>", "[UNK]")
_USUAL_SPECIALS = (*_USUAL_EOS, *_USUAL_UNKNOWN, "<s>", "<bos>", "[BOS]", "<pad>", "[PAD]")


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> tuple[Tokenizer, TokenizerInfo, bytes]:
    """From a hub name, a folder, a tokenizer.json, a vocabulary file, or `bytes` for UTF-8 bytes.

    Returns the tokenizer without truncation and padding, its description, and its JSON.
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
    return tokenizer, TokenizerInfo(name=name, identity=checksum(text), eos=eos, prefix=prefix, suffix=suffix), text


def vocabulary_size(tokenizer: Tokenizer) -> int:
    """One more than the greatest id, added tokens included."""
    return max(tokenizer.get_vocab().values(), default=0) + 1


def _bytes() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _load(name: str) -> tuple[Tokenizer, dict[str, Any]]:
    if os.path.isdir(name):
        file, beside = Path(name, "tokenizer.json"), [Path(name, each) for each in _SETTINGS]
    elif os.path.exists(name):
        file = Path(name)
        beside = [file.with_name(each) for each in _SETTINGS if file.name == "tokenizer.json"]
    else:
        file, beside = _download(name)
    try:
        settings = [json.loads(path.read_text("utf-8-sig")) for path in reversed(beside) if path.exists()]
        merged = {key: each for one in settings for key, each in one.items()}
        if file.suffix.lower() != ".json":
            return _from_vocabulary(file.read_text("utf-8-sig").removesuffix("\n").split("\n")), merged
        text = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        whole = re.search(rb'"model"\s*:\s*\{', text)
        return Tokenizer.from_buffer(text) if whole else _from_vocabulary(json.loads(text)), merged
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise ConfigError(
            f"Cannot load the tokenizer {file}: {error}. Expected a tokenizer.json, or a vocabulary: "
            "one token a line, a JSON list of tokens, or a JSON mapping of tokens to ids."
        ) from None


def _download(name: str) -> tuple[Path, list[Path]]:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        file = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
        try:
            # Naming the commit keeps both files of one version, and spares a request once they are cached.
            return file, [Path(huggingface_hub.hf_hub_download(name, _SETTINGS[0], revision=file.parent.name))]
        except EntryNotFoundError:
            return file, []
    except Exception as error:  # the hub's client has no common base for its errors
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"The tokenizer {name!r} is no file or folder, and the Hugging Face hub gave no tokenizer.json for it: "
            f"{cause} Check the name, or give a local copy."
        ) from None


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
    named = settings.get("eos_token")
    if named is not None:
        return tokenizer.token_to_id(named["content"] if isinstance(named, dict) else str(named))
    specials = {
        token.content: number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special
    }
    return next((specials[token] for token in _USUAL_EOS if token in specials), None)
