"""Audio in chats beside Qwen2-Audio's processor, and the positions that packed preference pairs take beside TRL's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata
from benchmarks.conversion.audio import speech_corpus
from benchmarks.corpus import built, converted
from benchmarks.timing import Benchmark, Measured, Row, figure, forked, measure, row, with_peers

_MARKER = "<|AUDIO|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|AUDIO|>' if p.type == 'audio' else p.text }}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_QUESTION, _REPLY = "What is said here?", "Some words that were said."
_PAIRS, _PAIR_ROWS, _PAIR_LENGTH = 8000, 8, 4096


def _clips() -> list[Path]:
    folder = speech_corpus("flac", 1)
    return [
        folder / json.loads(line)["audio_filepath"] for line in (folder / "manifest.jsonl").read_text().splitlines()
    ]


def _tokenizer() -> str:
    def build(path: Path) -> None:
        import tokenizers

        from jaxdata.store.format.tokenizer import load_tokenizer

        tokenizer = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes")[2])
        tokenizer.add_special_tokens([_MARKER, "<end>"])
        tokenizer.save(str(path / "tokenizer.json"))

    return str(built("audio-chat-tokenizer", build) / "tokenizer.json")


def _chats() -> str:
    def chat(path: Path) -> dict[str, Any]:
        content = [{"type": "audio", "audio": str(path)}, {"type": "text", "text": _QUESTION}]
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": _REPLY}]}

    text = {"kind": "chat", "from": "messages", "tokenizer": _tokenizer(), "chat_template": _TEMPLATE, "eos": "<end>"}
    return converted("audio-chats", lambda: {"source": map(chat, _clips()), "fields": {"text": text}})


def _ours(with_features: bool) -> Measured:
    from jaxdata.layouts import audio_chat_inputs

    batch = {"mode": "pack", "rows": 2, "length": 2048}
    config = {"sources": [_chats()], "layout": "qwen2_audio", "batch": batch, "epochs": None}
    loader = jaxdata.torch.Loader(jaxdata.Pipeline.from_config(config))

    def count(batch: Any) -> tuple[int, int]:
        if with_features:
            audio_chat_inputs(batch, "qwen2_audio")
        return int((batch["segment_ids"] > 0).sum()), batch["segment_ids"].numel()

    return measure(loader, count)


def _processor(workers: int) -> Measured:
    import soundfile
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=_tokenizer(), pad_token="<end>")
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), tokenizer)
    text = f"user:{_MARKER}{_QUESTION}<end>assistant:{_REPLY}<end>"

    def collate(paths: list[Path]) -> Any:
        audio = [soundfile.read(path, dtype="float32")[0] for path in paths]
        return dict(
            processor(text=[text] * len(paths), audio=audio, padding=True, sampling_rate=16_000, return_tensors="pt")
        )

    context = "fork" if workers else None
    loader = torch.utils.data.DataLoader(
        _clips() * 100, 8, shuffle=True, collate_fn=collate, num_workers=workers, multiprocessing_context=context
    )
    return measure(loader, lambda batch: (int(batch["attention_mask"].sum()), batch["attention_mask"].numel()))


def _audio_rows() -> Iterator[Row]:
    """The processor always computes features on the CPU. jaxdata leaves them to the device, or does as it does."""
    peers = {f"processor, {n} workers": forked(_processor, n) for n in (0, 2)} if with_peers() else {}
    yield row("qwen2_audio, features left to the device", "positions/s", forked(_ours, False), peers)
    yield row("qwen2_audio, features on the CPU", "positions/s", forked(_ours, True), peers)


def _pair_lengths() -> np.ndarray:
    """`[pairs, 3]`: the tokens of the prompt and of both replies. All are lognormal, and the replies correlate."""
    rng = np.random.default_rng(0)
    replies = rng.lognormal(np.log(220), 0.7, (_PAIRS, 1)) * rng.lognormal(0, 0.5, (_PAIRS, 2))
    return np.column_stack([rng.lognormal(np.log(110), 0.9, _PAIRS), replies]).clip(4, 2000).astype(int)


def _pairs() -> str:
    def pair(prompt: int, *replies: int) -> dict[str, Any]:
        halves = dict(zip(("chosen", "rejected"), replies, strict=True))
        ids = {half: np.ones(prompt + reply, np.int32) for half, reply in halves.items()}
        return ids | {f"{half}_mask": np.arange(len(own)) >= prompt for half, own in ids.items()}

    fields = {half: {"kind": "tokens", "loss_mask": f"{half}_mask"} for half in ("chosen", "rejected")}
    return converted("pairs", lambda: {"source": (pair(*each) for each in _pair_lengths()), "fields": fields})


def _pair_rows() -> Iterator[Row]:
    """TRL pads all the sequences of a batch to its longest. Its default batch has 8 pairs."""
    lengths = _pair_lengths()
    longest = (lengths[:, 0] + lengths[:, 1:].max(axis=1)).reshape(-1, 8).max(axis=1)
    config = {"sources": [_pairs()], "layout": "preference", "batch": {"rows": _PAIR_ROWS, "length": _PAIR_LENGTH}}
    ours = jaxdata.Pipeline.from_config(config).num_steps * _PAIR_ROWS * _PAIR_LENGTH * 2
    fill = (lengths.sum() + lengths[:, 0].sum()) / ours
    yield figure(
        "preference, an epoch", "positions", ours, peer=16 * int(longest.sum()), peer_name="padded as TRL", fill=fill
    )


def benchmarks() -> Iterator[Benchmark]:
    yield Benchmark("audio in chats", _audio_rows, _chats)
    yield Benchmark("preference pairs", _pair_rows, _pairs)
