import json
import re

import pytest
import torch

from jaxdata.hosts import ranks
from jaxdata.torch import Loader
from tests.torch import support


@pytest.fixture
def run_page(text, tmp_path, monkeypatch):
    """Runs a page's Python in a folder with `pipeline.yaml` and `model`, and gives the names that it defines."""
    monkeypatch.chdir(tmp_path)
    config = support.text_config(text, batch={"rows": 2, "length": 128})
    (tmp_path / "pipeline.yaml").write_text(json.dumps(config))
    support.tiny_llama().save_pretrained("model")

    def run(page):
        names = {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", (support.ROOT / page).read_text(), re.S)), names)
        return names

    return run


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*pin_memory")
def test_the_code_on_the_torch_page_runs(run_page):
    assert run_page("docs/torch.md")["mask"].dtype == torch.bool


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_code_on_the_trainers_page_runs(run_page, tmp_path):

    names = run_page("docs/trainers.md")
    support.assert_same([names["for_transformers"]], [names["flattened"]])
    assert (tmp_path / f"checkpoints/checkpoint-{len(names['loader'])}/trainer_state.json").exists()


def test_the_loader_lists_the_known_names_of_mesh_dimensions():
    for kind, known in (("Divide the rows", ranks._DATA_DIMS), ("Get equal rows", ranks._MODEL_DIMS)):
        assert set(re.findall(r"`(\w+)`", re.search(rf"- {kind}:[^.]*", Loader.__doc__)[0])) == known
