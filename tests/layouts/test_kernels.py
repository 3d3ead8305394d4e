"""The kernels stay inside their arrays, whatever copies they are given."""

import numpy as np
import pytest

from jaxdata.layouts.engine import floats, instructions, placing
from jaxdata.layouts.engine.copies import new_copies
from jaxdata.layouts.engine.instructions import CopyAsTokens, CopyChat, CopyRepeated, CopyUnits, Stored
from jaxdata.layouts.engine.writer import ArrayWriter, SpanInstructions

DATA = np.frombuffer(np.arange(1, 25, dtype=np.uint16).tobytes(), np.uint8)
NARROW, WIDE = np.dtype(np.uint16), np.dtype(np.int32)
INSTRUCTIONS = [
    *instructions.copy(Stored(NARROW)),
    CopyChat(Stored(WIDE), as_labels=True, width=1),
    CopyRepeated(Stored(WIDE), times=2, width=1),
    CopyAsTokens(Stored(WIDE, 2), 2, (0, 0), compared=1, width=1),
    CopyUnits(Stored(NARROW, 2), delay=1, width=2),
    *instructions.codes(Stored(NARROW, 2), 0, (0, 1), (0, 1), 0, 0, 0),
]


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
@pytest.mark.parametrize("wrong", [{"start": 44}, {"start": -8}, {"position": 5}])
def test_a_copy_that_leaves_its_arrays_is_refused(instruction, wrong):
    memory = np.full(40, 77, np.int32)
    copies = new_copies(np.zeros(1), count=4, size=4, **wrong)
    with pytest.raises(AssertionError, match="reaches beyond"):
        ArrayWriter([SpanInstructions(0, [instruction])], WIDE, 2).write(copies, DATA, memory[8:24])
    assert (memory[:8] == 77).all() and (memory[24:] == 77).all()


@pytest.mark.parametrize("width", [1, 3, 8, 9, 16, 21])
def test_delayed_codes_equal_a_cell_by_cell_model_in_any_stretch(width):
    rng = np.random.default_rng(width)
    for _ in range(60):
        codes = rng.integers(0, 60000, (rng.integers(1, 30), width)).astype(NARROW)
        order, delays = rng.permutation(width).tolist(), rng.integers(0, 12, width).tolist()
        columns = [[-1] * d + codes[:, k].tolist() + [-2] + [-3] * (11 - d) for k, d in zip(order, delays, strict=True)]
        skip, end = sorted(rng.integers(0, len(codes) + 13, 2))
        out = np.empty((end - skip, width), WIDE)
        written = instructions.codes(Stored(NARROW, width), 0, order, delays, -1, -2, -3)
        copies = new_copies(np.zeros(1), count=end - skip, skip=skip, size=len(codes))
        data = np.frombuffer(codes.tobytes(), np.uint8)
        ArrayWriter([SpanInstructions(0, written)], WIDE, width).write(copies, data, out.reshape(-1))
        assert out.tolist() == np.array(columns).T[skip:end].tolist()


def test_placing_cuts_copies_to_their_segment_and_refuses_an_overfull_row():
    copies, placed = new_copies(np.zeros(1), span=2, position=-3, count=1000), np.empty(8, placing.COPY)
    segments, rows = np.array([(0, 1, 0, 0, 5)], placing.SEGMENT), np.array([0, 0, 1])
    used = placing.place(copies, segments, rows, 8, 0, False, placing.NEVER, placed)
    assert placed[:used][["span", "position", "count"]].tolist() == [(0, 0, 8), (1, 8, 5), (2, 8, 5), (0, 13, 3)]
    with pytest.raises(AssertionError, match="overfills"):
        placing.place(copies, segments, rows, 4, 0, False, placing.NEVER, placed)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_padding_is_zeroed_at_any_alignment_and_nothing_beside_it(dtype):
    frames = np.arange(1, 7, dtype=np.float16)
    data, table = np.frombuffer(frames.tobytes(), np.uint8), floats.FloatTable(np.array([0, 0, 2, 2]), 3)
    for shift, before, after in np.random.default_rng(0).integers(0, 50, (300, 3)).tolist():
        wanted = np.concatenate([np.zeros(3 * before), frames, np.zeros(3 * after)])
        memory = np.full(shift + len(wanted) + 64, 9, dtype)
        copies = new_copies(np.zeros(2), span=[0, 1], position=[0, before], count=[before, 2 + after], size=2)
        floats.write_floats(copies, table, floats.UNSCALED, data, memory[shift:-64], 3, dtype)
        assert memory.tolist() == [9] * shift + wanted.tolist() + [9] * 64
