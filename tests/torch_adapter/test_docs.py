import json
import re

import pytest

from jaxdata.torch import ranks
from tests.torch_adapter import support

PAGE = (support.ROOT / "docs/torch.md").read_text()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*pin_memory")
def test_the_code_on_the_page_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipeline.yaml").write_text(json.dumps(support.text_config(text)))
    support.tiny_llama().save_pretrained("model")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), names)
    support.assert_same([names["for_transformers"]], [names["flattened"]])
    assert (tmp_path / f"checkpoints/checkpoint-{len(names['loader'])}/trainer_state.json").exists()


def test_the_page_lists_the_known_names_of_mesh_dimensions():
    for kind, known in (("Divide the rows", ranks._DATA_DIMS), ("Get equal rows", ranks._MODEL_DIMS)):
        assert set(re.findall(r"`(\w+)`", re.search(rf"\| {kind} \|.*", PAGE)[0])) == known
