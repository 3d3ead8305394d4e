"""`augment.speed`: plays each example's waveform faster or slower, which changes its length."""

from fractions import Fraction

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.plan.choices.chance import Chance
from jaxdata.plan.config import SourceConfig
from jaxdata.plan.examples import BareExamples

_STEPS = 1000
"""A speed is counted in thousandths, so that lengths follow from it exactly."""


class Speeds:
    """Draws a speed for each example. All of its own waveforms get the same, so they stay aligned."""

    def __init__(self, config: SourceConfig, layout: BoundLayout, chance: Chance) -> None:
        assert config.augment is not None
        self._chance, self._choices = chance, np.array([round(each * _STEPS) for each in config.augment.speed])
        self.slowest = Fraction(int(self._choices.min()), _STEPS)
        timed = [slot for slot in layout.with_role("target", "other") if layout.field(slot).runs_in_time]
        self.slots = [slot for slot in timed if layout.field(slot).is_waveform]
        if not self.slots or len(self.slots) < len(timed) or layout.with_role("words", "along") or config.context:
            raise ConfigError(
                f"`augment.speed` needs a layout that reads a waveform of {layout.snapshot}, with no codes, latents, "
                "timed words, `along` or `context` beside it, since those would not follow."
            )

    def draw(self, bare: BareExamples, epochs: np.ndarray) -> np.ndarray:
        """Each example's speed, in thousandths."""
        return self._choices[self._chance.bits(("speed",), epochs, bare.record, bare.start) % len(self._choices)]

    def resize(self, sizes: np.ndarray, speeds: np.ndarray) -> None:
        """Turns the samples that are read into the samples that they become."""
        sizes[:, self.slots] = -(-sizes[:, self.slots] * _STEPS // speeds[:, None])


def as_factors(speeds: np.ndarray) -> np.ndarray:
    return speeds / _STEPS


def samples_to_read(samples: int, speeds: np.ndarray) -> np.ndarray:
    """The most stored samples that become at most so many at each speed."""
    return samples * speeds // _STEPS
