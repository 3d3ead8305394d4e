"""Made-up speech, in the two forms that real corpora most often have."""

import io
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CODEBOOKS, CODEBOOK_SIZE, FRAME_RATE = 4, 64, 12.5

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPEAKERS = 6


def clips(count: int, name: str, seed: int) -> list[dict[str, Any]]:
    """Each letter is one frame, whose codes follow from the letter and the speaker, so there is something to learn."""
    random, made = np.random.RandomState(seed), []
    for number in range(count):
        speaker, text = random.randint(_SPEAKERS), " ".join(random.choice(_WORDS, random.randint(1, 4)))
        letters = np.frombuffer(text.encode(), np.uint8).astype(np.int16)
        codes = (letters[:, None] * np.arange(1, 2 * CODEBOOKS, 2) + speaker * np.arange(CODEBOOKS)) % CODEBOOK_SIZE
        made.append({"id": f"{name}-{number:03}", "speaker": f"{name}-{speaker}", "text": text, "codes": codes})
    return made


def write_tar(path: Path, clips: list[dict[str, Any]]) -> None:
    """Writes a WebDataset shard, with codes as `[frames, codebooks]`."""
    with tarfile.open(path, "w") as tar:
        for clip in clips:
            np.save(codes := io.BytesIO(), clip["codes"])
            notes = json.dumps({"text": clip["text"], "speaker": clip["speaker"]})
            for suffix, data in (("codes.npy", codes.getvalue()), ("json", notes.encode())):
                member = tarfile.TarInfo(f"{clip['id']}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_parquet(path: Path, clips: list[dict[str, Any]]) -> None:
    """Writes a parquet file, with codes as `[codebooks][frames]`."""
    pq.write_table(pa.Table.from_pylist([clip | {"codes": clip["codes"].T.tolist()} for clip in clips]), path)
