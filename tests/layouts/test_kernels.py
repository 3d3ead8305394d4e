"""The kernels stay inside their arrays, whatever runs they are given."""

import numpy as np
import pytest

from jaxdata.layouts.engine import floats, instructions, kernels
from jaxdata.layouts.engine.instructions import Stored, Table
from jaxdata.layouts.engine.runs import new_runs

DATA = np.frombuffer(np.arange(1, 25, dtype=np.uint16).tobytes(), np.uint8)
COPIES = [
    instructions.tokens(Stored(2)),
    instructions.tokens(Stored(4, 2), (0, 0), compared=1),
    *instructions.codes(Stored(2, 2), 0, (1, 1), 0, 0, 0),
    *instructions.codes(Stored(2, 2), 0, (0, 1), 0, 0, 0),
]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("wrong", [{"start": 44}, {"start": -8}, {"position": 5}])
def test_a_run_that_leaves_its_arrays_is_refused(copy, wrong):
    memory = np.full(40, 77, np.int32)
    runs = new_runs(np.zeros(1), count=4, size=4, **wrong)
    with pytest.raises(AssertionError, match="reaches beyond"):
        kernels.write_integers(runs, *Table.of([[copy]]), DATA, memory[8:24], 2)
    assert (memory[:8] == 77).all() and (memory[24:] == 77).all()


def test_placing_cuts_runs_to_their_segment_and_refuses_an_overfull_row():
    runs, placed = new_runs(np.zeros(1), span=2, position=-3, count=1000), np.empty(8, kernels.RUN)
    segments, rows = np.array([(0, 1, 0, 0, 5)], kernels.SEGMENT), np.array([0, 0, 1])
    used = kernels.place(runs, segments, rows, 8, 0, False, kernels.NEVER, placed)
    assert placed[:used][["span", "position", "count"]].tolist() == [(0, 0, 8), (1, 8, 5), (2, 8, 5), (0, 13, 3)]
    with pytest.raises(AssertionError, match="overfills"):
        kernels.place(runs, segments, rows, 4, 0, False, kernels.NEVER, placed)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_padding_is_zeroed_at_any_alignment_and_nothing_beside_it(dtype):
    frames = np.arange(1, 7, dtype=np.float16)
    data, items = np.frombuffer(frames.tobytes(), np.uint8), np.array([0, 0, 2, 2])
    for shift, before, after in np.random.default_rng(0).integers(0, 50, (300, 3)).tolist():
        wanted = np.concatenate([np.zeros(3 * before), frames, np.zeros(3 * after)])
        memory = np.full(shift + len(wanted) + 64, 9, dtype)
        runs = new_runs(np.zeros(2), span=[0, 1], position=[0, before], count=[before, 2 + after], size=2)
        floats.write_floats(runs, items, data, floats.UNSCALED, memory[shift:-64], 3, 3)
        assert memory.tolist() == [9] * shift + wanted.tolist() + [9] * 64
