"""Compares each codec's speed and codes with those of the model's own `encode`."""

import tempfile
from collections.abc import Iterator
from typing import Any

from jaxdata.audio import comparison
from jaxdata.checkup.random_codecs import save_random_codec
from jaxdata.checkup.trials import Result
from jaxdata.errors import Error

_EQUAL_ENOUGH = 0.999
"""A batch's products may round otherwise than a single clip's, which now and then picks a neighbouring code."""

_SMALL: dict[str, dict[str, Any]] = {
    "kyutai/mimi": {"model_type": "mimi"},
    "facebook/encodec_24khz": {"model_type": "encodec"},
    "descript/dac_44khz": {"model_type": "dac", "sampling_rate": 44_100},
}
"""The codecs that are quickly made with random weights, with where they differ from transformers' default config."""


def compare_codecs(device: str) -> Iterator[Result]:
    for name in comparison.CODECS:
        try:
            found, weights = _compare(name, device)
        except Error as error:
            yield Result(name, f"skipped: {error}")
            continue
        speeds = f"{found.speed:.0f} times real time, and its owner's {found.owner_speed:.0f}"
        verdict = "ok" if found.equal_codes >= _EQUAL_ENOUGH else "FAILED"
        yield Result(name + weights, f"{speeds}; {found.equal_codes:.2%} of codes equal", verdict)


def _compare(name: str, device: str) -> tuple[comparison.Comparison, str]:
    """Compares the cached weights, or else random ones. Also returns a remark that says which."""
    seconds = 10 if device == "cpu" else 600
    try:
        return comparison.compare_with_owner(name, device, seconds), ""
    except Error:
        if name not in _SMALL:
            raise
    with tempfile.TemporaryDirectory(prefix="jaxdata-check-") as folder:
        random_codec = save_random_codec(folder, **_SMALL[name])
        return comparison.compare_with_owner(random_codec, device, seconds), ", with random weights"
