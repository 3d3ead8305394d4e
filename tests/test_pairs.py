"""Preference pairs: their log-probabilities and the trainers' forms, against TRL itself and against plain loops."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

import converters
import jaxdata
from jaxdata.conventions import TRL, HuggingFace, Tunix
from jaxdata.torch import Loader, pair_log_probs
from tests.fixtures import SPEECH, clips, write

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {"id": str(n), "prompt": "Say" + " it" * n, "chosen": " blue" * (1 + n % 3), "rejected": " green" * (7 - n)}
    for n in range(7)
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("pairs") / "data")
    converters.convert({"source": iter(ROWS), "output": path, "id": "id", "tokenizer": TOKENIZER})

    def make(mode, rows):
        batch = {"mode": mode, "rows": rows, "length": 32}
        return jaxdata.Pipeline.from_config(
            {"sources": [path], "layout": "preference", "batch": batch, "shuffle": False}
        )

    return make


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    import datasets
    import trl

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = [
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes))
        for _ in range(2)
    ]
    config = trl.DPOConfig(tmp_path_factory.mktemp("trl"), use_cpu=True, bf16=False, gradient_checkpointing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    return trl.DPOTrainer(*models, config, train_dataset=datasets.Dataset.from_list(ROWS), processing_class=tokenizer)


def test_the_dpo_loss_of_a_packed_batch_is_trls(run, trainer):
    pipeline = run("pack", 4)
    [batch] = Loader(pipeline)
    assert batch["segment_ids"].max() > 1

    def log_probs(model):
        logits = [
            model(batch[f"{half}input_ids"], position_ids=batch[f"{half}positions"], use_cache=False).logits
            for half in ("", "rejected_")
        ]
        return pair_log_probs(pipeline.description, batch, *logits)

    own, reference = log_probs(trainer.model), log_probs(trainer.ref_model)
    margins = (own.chosen - reference.chosen) - (own.rejected - reference.rejected)
    loss = -torch.nn.functional.logsigmoid(0.1 * margins[own.present]).mean()
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert abs(expected.item() - np.log(2)) > 0.01
    [converted] = Loader(pipeline, convention="trl")
    torch.testing.assert_close([loss, trainer.compute_loss(trainer.model, converted)], [expected] * 2)
    weights = list(trainer.model.parameters())
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


def test_the_trainer_takes_packed_pairs_in_trls_form(run, trainer, tmp_path):
    class Dpo(jaxdata.torch.Trainer):
        def compute_loss(self, model, batch, *_, **__):
            return trainer.compute_loss(model, batch)

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=0, max_steps=1, save_strategy="no")
    found = Dpo(trainer.model, arguments, train_dataset=Loader(run("pack", 4), convention="trl")).train()
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert found.training_loss == pytest.approx(expected.item(), rel=1e-4)
    trainer.model.zero_grad()


def test_the_conventions_hold_trls_own_tokens(run, trainer):
    pipeline, rows = run("pad", 8), list(trainer.train_dataset)
    found, expected = TRL(pipeline)(pipeline.batch_at(0)), trainer.data_collator(rows)
    for each in (found, expected):
        each["input_ids"] *= each["attention_mask"]
    np.testing.assert_equal(found, {name: each.numpy() for name, each in expected.items()})

    found = Tunix(pipeline, 9, 10)(pipeline.batch_at(0))
    for name, length in {"prompt": 9, "chosen": 10, "rejected": 10}.items():
        for number, ids in enumerate([*(row[f"{name}_ids"] for row in rows), []]):
            mask = sorted(np.arange(length) < len(ids), reverse=name != "prompt")
            assert found[f"{name}_mask"][number].tolist() == mask and found[f"{name}_ids"][number][mask].tolist() == ids


@pytest.mark.parametrize("mode", ["pack", "pad"])
@pytest.mark.parametrize("labels", ["shifted", "unshifted"])
def test_pairs_of_speech_sum_over_positions_and_codebooks(tmp_path, mode, labels):
    rows = [
        row | {"worse": other["codes"]}
        for row, other in zip(*[clips(5, frames=(2, 9), size=8, seed=n) for n in (0, 1)], strict=True)
    ]
    codes = SPEECH["codes"] | {"size": 8}
    path = write(tmp_path, rows, {"text": SPEECH["text"], "codes": codes, "worse": codes})
    parts, arrays = [{"codes": "codes", "pattern": "parallel"}], {"codes": "codes", "targets": "code_labels"}
    layout = {"parts": parts, "arrays": arrays, "labels": labels, "pair": {"codes": "worse"}}
    pipeline = jaxdata.Pipeline.from_config(
        {"sources": [path], "layout": layout, "batch": {"mode": mode, "rows": 8, "length": 20}}
    )
    batch, by_id = pipeline.batch_at(0), {row["id"]: row for row in rows}
    table = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).log_softmax(-1).numpy()  # by previous code
    logits = [table[batch[name].clip(0, 7)] + 3 for name in ("codes", "rejected_codes")]

    expected = np.zeros((3, 8, 20 if mode == "pack" else 1))
    for row, ids in enumerate(pipeline.explain(0)):
        for number, id in enumerate(ids):
            sums = [table[by_id[id][name][:-1], by_id[id][name][1:]].sum() for name in ("codes", "worse")]
            expected[:, row, number] = *sums, True
    sharded = jax.device_put((batch, *logits), jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data")))
    in_jax = jax.jit(functools.partial(jaxdata.jax.pair_log_probs, pipeline.description))(*sharded)
    in_torch = pair_log_probs(pipeline.description, next(iter(Loader(pipeline))), *map(torch.tensor, logits))
    for found in (in_jax, in_torch):
        np.testing.assert_allclose([np.asarray(each) for each in found], expected, rtol=1e-5)


def test_what_does_not_suit_is_refused(run):
    packed, padded = run("pack", 2), run("pad", 8)
    for attempt, message in [
        (lambda: HuggingFace(packed), "one sequence"),
        (lambda: Tunix(packed), "Set `batch.mode` to `pad`"),
        (lambda: Tunix(padded, prompt_length=3)(padded.batch_at(0)), "A prompt has 7 tokens"),
        (lambda: Tunix(padded)(jax.device_put(padded.batch_at(0))), "takes numpy batches"),
        (lambda: pair_log_probs(packed.description, packed.batch_at(0), *[torch.zeros(2, 31, 5)] * 2), "shape"),
    ]:
        with pytest.raises(jaxdata.Error, match=message):
            attempt()


def test_the_code_of_the_guide_runs(trainer, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    questions = [{"prompt": [{"role": "user", "content": f"Count to {n}."}], "answer": "yes"} for n in range(2)]
    for name, rows in {"questions": questions, "pairs": ROWS}.items():
        converters.convert({"source": iter(rows), "output": f"data/{name}", "tokenizer": TOKENIZER})
    page = (Path(__file__).parents[1] / "docs/post_training.md").read_text()
    names = {"model": trainer.model, "reference_model": trainer.model}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["loss"].item() == pytest.approx(np.log(2))
