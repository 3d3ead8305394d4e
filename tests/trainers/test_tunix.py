import importlib.util
import re

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="run by `make test-trainers`")


@pytest.mark.parametrize("example", ["tunix_train.py", "tunix_dpo.py"])
def test_tunix_stops_on_two_devices_and_resumes_on_four_with_the_same_losses(example, request, run_example, tmp_path):
    config = request.getfixturevalue("pairs_config" if "dpo" in example else "config")

    def train(output, steps, devices):
        options = ["--output", tmp_path / output, "--steps", steps, "--vocabulary", 64]
        printed = run_example(example, config, *options, devices=devices)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", printed)}

    whole, before, after = train("whole", 8, devices=2), train("broken", 3, devices=2), train("broken", 8, devices=4)
    assert (list(before), list(after)) == ([0, 1, 2], [3, 4, 5, 6, 7])
    assert before | after == pytest.approx(whole, abs=1e-4) and whole[7] < whole[0]
