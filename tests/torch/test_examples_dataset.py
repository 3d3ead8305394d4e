import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import jaxdata
from jaxdata.torch import Examples
from tests import fixtures, oracle
from tests.torch import support
from tests.torch.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(os.fork|multi-threaded)")


def test_examples_equal_the_oracle_in_any_order_and_across_sources(clips, tmp_path):
    more = fixtures.clips(9, seed=1, prefix="more")
    pipeline = support.speech(clips, reference=None, sources=[clips, fixtures.write(tmp_path, more)])
    examples, rows = Examples(pipeline), fixtures.clips(110) + more
    assert len(examples) == len(rows)
    order = [118, 3, 110, -1, 109, 3]
    for example, index in zip([*examples.__getitems__(order), examples[np.int64(7)]], [*order, 7], strict=True):
        expected = oracle.higgs_v3(rows[index]["text"], rows[index]["codes"])
        length = len(expected["text_ids"])
        assert_same([example], [expected | {"segment_ids": np.ones(length), "positions": np.arange(length)}])
        assert examples.lengths()[index] == length
    with pytest.raises(IndexError, match="119 examples"):
        examples[119]


@pytest.mark.parametrize("workers", [0, 2])
def test_collated_examples_are_pad_mode_batches_in_each_epoch(clips, workers):
    keys = {"rows": 10, "shuffle": False, "epochs": 2, "dropout": {"reference": 0.3}}
    examples, batches = Examples(support.speech(clips, **keys)), []
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    outer = DataLoader(examples, 10, collate_fn=examples.collate, num_workers=workers, **options)
    for epoch in range(2):
        examples.set_epoch(epoch)
        batches += outer
    padded = support.numpy_batches(support.speech(clips, mode="pad", **keys))
    trimmed = [{name: array[:, : each["positions"].max() + 1] for name, array in each.items()} for each in padded]
    assert_same(batches, trimmed)
    assert batches[0]["labels"].dtype == torch.int64
    assert not torch.equal(batches[0]["text_ids"], batches[11]["text_ids"])


def test_values_are_stacked_and_latents_padded(latents):
    examples = Examples(jaxdata.Pipeline.from_config(latents))
    batch = examples.collate([examples[0], examples[1]])
    length = int(examples.lengths()[:2].max())
    padded = latents | {"shuffle": False, "batch": {"mode": "pad", "rows": 2, "length": 48}}
    arrays = jaxdata.Pipeline.from_config(padded).batch_at(0)
    arrays = {name: each[:, :length] if each.shape[1:2] == (48,) else each for name, each in arrays.items()}
    assert_same([batch | {"latents": batch["latents"].float()}], [arrays | {"latents": np.float32(arrays["latents"])}])


def test_examples_without_counters_are_collated_too(clips):
    keys = {"mode": "pad", "reference": None}
    plain, bare = (
        Examples(support.speech(clips, layout={"name": "csm", "counters": on}, **keys)) for on in (True, False)
    )
    expected = plain.collate([plain[0], plain[1]])
    del expected["segment_ids"], expected["positions"]
    assert_same([bare.collate([bare[0], bare[1]])], [{name: each.numpy() for name, each in expected.items()}])


def test_a_pickled_dataset_keeps_its_epoch(pipeline):
    examples = Examples(pipeline)
    examples.set_epoch(3)
    assert_same(pickle.loads(pickle.dumps(examples)).__getitems__(range(9)), examples.__getitems__(range(9)))


def test_weights_are_refused_since_the_sampler_would_ignore_them(clips):
    with pytest.raises(jaxdata.ConfigError, match="A sampler takes the place of weights"):
        Examples(support.speech(clips, sources=[{"path": clips, "weight": 1}]))


def test_each_piece_of_a_split_document_is_an_example(tmp_path):
    path = support.write_text(tmp_path, [{"id": str(n), "text": np.arange(2, 2 + n)} for n in (70, 3, 33)])
    examples = Examples(jaxdata.Pipeline.from_config(support.text_config(path, too_long="split")))
    targets = [token for number in range(len(examples)) for token in examples[number]["targets"].tolist()]
    assert targets == [token for n in (70, 3, 33) for token in (*range(3, 2 + n), support.EOS)]
    assert examples.lengths().max() <= 32
