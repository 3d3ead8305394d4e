"""Chats, turns, duplex calls and interleaving, each beside Grain with the same layout in numpy."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

import jaxdata
from benchmarks import peers
from benchmarks.corpus import CLIPS_PER_SPEAKER, LATENTS, Corpus, built, converted
from benchmarks.peers import Setting
from benchmarks.timing import Benchmark, Measured, Row, chosen, forked, measure, row
from tests import oracle
from tests.oracle import IGNORE, ints

Arrays = dict[str, np.ndarray]

_CHATS = Corpus(30_000, kind="text", median=300, sigma=0.7, shortest=40, longest=2000)
_SPEECH = Corpus(50_000, width=1, size=6561)
_TURNS = Corpus(20_000, width=32, size=2048)
_CALLS = Corpus(6000, width=16, size=2048, median=900, shortest=200, longest=1250)
_CONTEXT, _FRAME_RATE, _PATCH = 3, 12.5, 2


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    dataset: Callable[[], str]
    config: dict[str, Any]
    stored: Callable[[], Iterable[Sequence[np.ndarray]]]
    """The arrays of each of Grain's records."""
    lay_out: Callable[["_Records", int], Arrays]
    best: Setting = peers.PROCESSES


class _Records:
    """A Grain source of laid-out examples. A record is the lengths of its arrays, and then their bytes."""

    def __init__(self, case: Case) -> None:
        def write(folder: Path) -> None:
            writer = ArrayRecordWriter(str(folder / "0.array_record"), "group_size:1,uncompressed")
            for arrays in case.stored():
                writer.write(np.array([each.size for each in arrays], np.int32).tobytes() + b"".join(arrays))
            writer.close()

        self._types = [(each.dtype, (-1, *each.shape[1:])) for each in next(iter(case.stored()))]
        self._source = grain.sources.ArrayRecordDataSource(str(built(f"grain-{case.name}", write) / "0.array_record"))
        self._lay_out = case.lay_out

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Arrays:
        return self._lay_out(self, index)

    def arrays(self, index: int) -> list[np.ndarray]:
        record, start, arrays = self._source[index], 4 * len(self._types), []
        for size, (dtype, shape) in zip(np.frombuffer(record, np.int32, len(self._types)), self._types, strict=True):
            arrays.append(np.frombuffer(record, dtype, size, start).reshape(shape))
            start += arrays[-1].nbytes
        return arrays


def _arrays_of(corpus: Corpus) -> Iterator[list[np.ndarray]]:
    return (list(example.values()) for example in corpus.examples())


def _chat_dataset() -> str:
    from benchmarks.conversion import shards

    fields = {"text": {"kind": "chat", "from": "messages", "tokenizer": shards.CHAT_TOKENIZER}}
    return converted(f"chats-{_CHATS.name}", lambda: {"source": shards.chats(_CHATS), "fields": fields})


def _stored_chats() -> Iterator[list[np.ndarray]]:
    return ([each["text"].astype(np.uint16), each["text_loss"].astype(bool)] for each in jaxdata.open(_chat_dataset()))


def _chat(records: _Records, index: int) -> Arrays:
    ids, has_loss = records.arrays(index)
    ids = ids.astype(np.int32)
    return {"inputs": ids[:-1], "targets": np.where(has_loss[1:], ids[1:], np.int32(IGNORE))}


def _turns_dataset() -> str:
    """Each speaker's clips are taken for one conversation."""
    rows = (
        example | {"conversation": number // CLIPS_PER_SPEAKER, "turn": number % CLIPS_PER_SPEAKER}
        for number, example in enumerate(_TURNS.examples())
    )
    codes = {"kind": "codes", "codebooks": _TURNS.width, "codebook_size": _TURNS.size}
    fields = {"text": "tokens", "codes": codes, "conversation": "number", "turn": "number"}
    return converted(f"turns-{_TURNS.name}", lambda: {"source": rows, "fields": fields})


def _csm_in_context(records: _Records, index: int) -> Arrays:
    first = index - min(_CONTEXT, index % CLIPS_PER_SPEAKER)
    turns = [oracle.csm(*records.arrays(each)) for each in range(first, index + 1)]
    return {name: np.concatenate([turn[name] for turn in turns]) for name in turns[0]}


def _stored_calls() -> Iterator[list[np.ndarray]]:
    """Words of one letter, their frames, and both channels' codes."""
    for example in _CALLS.examples():
        letters = ord("a") + example["text"] % 26
        yield [letters, np.linspace(1, len(example["codes"]) - 1, len(letters)).astype(np.int32), example["codes"]]


def _calls_dataset() -> str:
    def call(letters: np.ndarray, frames: np.ndarray, codes: np.ndarray) -> dict[str, Any]:
        starts = ((frames + 0.5) / _FRAME_RATE).tolist()
        words = [{"word": chr(each), "start": at, "end": at + 0.05} for each, at in zip(letters, starts, strict=True)]
        return {"words": [word | {"speaker": "SPEAKER_MAIN"} for word in words], "codes": codes}

    codes = {"kind": "codes", "codebooks": _CALLS.width, "codebook_size": _CALLS.size, "frame_rate": _FRAME_RATE}
    fields = {"words": {"kind": "words", "tokenizer": "bytes"}, "codes": codes}
    rows = (call(*arrays) for arrays in _stored_calls())
    return converted(f"calls-{_CALLS.name}", lambda: {"source": rows, "fields": fields})


def _moshi(records: _Records, index: int) -> Arrays:
    tokens, frames, codes = records.arrays(index)
    streams = np.empty((len(codes), 1 + codes.shape[1]), np.int32)
    streams[:, 0], streams[:, 1:] = 3, codes
    streams[frames - 1, 0] = 0
    streams[frames, 0] = tokens
    return {"codes": streams, "labels": streams[:, :9]}


def _cosyvoice(records: _Records, index: int) -> Arrays:
    text, codes = records.arrays(index)
    speech, size = codes[:, 0], _SPEECH.size
    rounds = len(text) // 5 if index % 2 and len(speech) > 3 * len(text) else 0
    words, sounds = text[: 5 * rounds].reshape(rounds, 5), speech[: 15 * rounds].reshape(rounds, 15)
    text, speech = text[5 * rounds :], speech[15 * rounds :]
    round_labels = np.full((rounds, 20), IGNORE, np.int32)
    round_labels[:, 4:19], round_labels[:, 19] = sounds, size + 2
    return {
        "input_ids": ints([0], np.hstack([words, sounds]).ravel(), text, [1], speech),
        "input_table": np.repeat(
            np.int32([2, *[0, 1] * rounds, 0, 2, 1]), [1, *[5, 15] * rounds, len(text), 1, len(speech)]
        ),
        "labels": ints([IGNORE], round_labels.ravel(), np.full(len(text), IGNORE), speech, [size]),
    }


def _voxcpm(records: _Records, index: int) -> Arrays:
    text, latents = records.arrays(index)
    first, patches = len(text) + 1, -(-len(latents) // _PATCH)
    features = np.zeros((first + patches + 1, _PATCH, latents.shape[1]), np.float32)
    features[first:].reshape(-1, latents.shape[1])[: len(latents)] = latents
    is_audio, stops = np.zeros(len(features), bool), np.zeros(len(features), np.int32)
    is_audio[first:-1], stops[-2] = True, 1
    return {
        "text_tokens": ints(text, [101], np.zeros(patches, np.int32), [102]),
        "audio_feats": features,
        "text_mask": ~is_audio,
        "audio_mask": is_audio,
        "loss_mask": is_audio,
        "labels": stops,
    }


_PACKED = {"batch": {"mode": "pack", "rows": 32, "length": 4096}}
_IN_CONTEXT = {"layout": "csm", "context": {"by": "conversation", "order": "turn", "turns": _CONTEXT}}
_PADDED_CALLS = {"layout": "moshi", "batch": {"mode": "pad", "rows": 16, "length": 1250}}
CASES = [
    Case("text on chats", _chat_dataset, _PACKED | {"layout": "text"}, _stored_chats, _chat),
    Case("csm with context", _turns_dataset, _PACKED | _IN_CONTEXT, partial(_arrays_of, _TURNS), _csm_in_context),
    Case("moshi", _calls_dataset, _PADDED_CALLS, _stored_calls, _moshi, peers.ALONE),
    Case(
        "cosyvoice",
        partial(_SPEECH.dataset, shards=50),
        _PACKED | {"layout": "cosyvoice"},
        partial(_arrays_of, _SPEECH),
        _cosyvoice,
    ),
    Case(
        "voxcpm",
        partial(LATENTS.dataset, shards=50),
        {"layout": {"name": "voxcpm", "patch": _PATCH}, "batch": {"mode": "pack", "rows": 32, "length": 2048}},
        partial(_arrays_of, LATENTS),
        _voxcpm,
    ),
]


def _pipeline(case: Case) -> jaxdata.Pipeline:
    return jaxdata.Pipeline.from_config(case.config | {"sources": [case.dataset()], "epochs": None})


def _ours(case: Case) -> Measured:
    return measure(_pipeline(case).host_batches())


def _grain(case: Case, setting: Setting) -> Measured:
    batch = case.config["batch"]
    return measure(peers.grain_batches(_Records(case), batch["mode"], [(batch["rows"], batch["length"])], setting))


def _run(case: Case) -> Iterator[Row]:
    settings = chosen(list(dict.fromkeys([case.best, *peers.SETTINGS])))
    others = {f"Grain, {each}": forked(_grain, case, each) for each in settings}
    yield row(f"preset {case.name}", "positions/s", forked(_ours, case), others)


def _prepare(case: Case) -> None:
    _pipeline(case).batch_at(0)
    _Records(case)[0]


def benchmarks() -> Iterator[Benchmark]:
    return (Benchmark(f"preset {case.name}", partial(_run, case), partial(_prepare, case)) for case in CASES)
