"""The adapter's output as it is, in a tiny Llama and in the Trainer."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import jaxdata
from examples import torch_trainer
from jaxdata.torch import Loader, Trainer, attention_mask
from tests.torch import support

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

UNSHIFTED = {"parts": [{"text": "text"}, {"tokens": support.EOS}]}


def loader_of(path, convention="huggingface", **keys):
    return Loader(jaxdata.Pipeline.from_config(support.text_config(path, **keys)), convention=convention)


def arguments(folder, **options):
    return transformers.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **options)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_changing_one_document_leaves_the_logits_of_the_others_unchanged(text, tmp_path, attention):
    model, loader, rows = support.tiny_llama(attention), loader_of(text), support.documents()
    changed = [id for row in loader.pipeline.explain(0) for id in row][1]
    rows = [row | {"text": row["text"] % 60 + 3} if row["id"] == changed else row for row in rows]
    before, after = next(iter(loader)), next(iter(loader_of(support.write_text(tmp_path, rows))))
    assert model.config.use_cache
    differs = (model(**before).logits != model(**after).logits).any(dim=-1)[0]
    assert differs.nonzero().flatten().tolist() == list(range(*before["cu_seq_lens_q"][1:3]))


@pytest.mark.parametrize("keys", [{}, {"mode": "pad"}, {"layout": UNSHIFTED}, {"layout": UNSHIFTED, "mode": "pad"}])
def test_the_packed_loss_equals_the_unpacked_one(text, keys):
    model, loader = support.tiny_llama(), loader_of(text, **keys)
    texts = {row["id"]: torch.tensor([[*row["text"], support.EOS]]) for row in support.documents()}
    documents = [texts[id] for row in loader.pipeline.explain(0) for id in row]
    losses = [model(input_ids=each, labels=each).loss.item() for each in documents]
    unpacked = np.average(losses, weights=[each.shape[1] - 1 for each in documents])
    assert model(**next(iter(loader))).loss.item() == pytest.approx(unpacked, rel=1e-5)


def test_a_rank_with_only_padding_adds_nothing_to_the_gradient(tmp_path):
    pipeline = jaxdata.Pipeline.from_config(support.text_config(support.write_text(tmp_path, support.documents(1))))
    (batch,), model = Loader(pipeline, convention="huggingface", rank=5, world_size=6), support.tiny_llama()
    loss = model(**batch, num_items_in_batch=9).loss
    loss.backward()
    assert loss == 0
    assert not any(each.grad.any() for each in model.parameters())


STAGES = [{"step": 2, "batch": {"rows": 3}}, {"step": 5, "batch": {"length": 96}}]


@pytest.mark.parametrize(
    ("keys", "options"),
    [({"epochs": 2}, ["--accumulate", "2"]), ({"epochs": None, "stages": STAGES}, ["--steps", "9"])],
)
def test_the_trainer_example_resumes_without_replaying_data(text, tmp_path, keys, options):
    support.tiny_llama().save_pretrained(tmp_path / "model")
    (tmp_path / "config.yaml").write_text(json.dumps(support.text_config(text, **keys)))
    command = [str(tmp_path / "config.yaml"), "--model", str(tmp_path / "model"), "--learning-rate", "0.01", *options]

    def train(output):
        trainer = torch_trainer.main([*command, "--save-every", "3", "--output", str(tmp_path / output)])
        log = [(each["step"], each["epoch"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
        return trainer, log

    whole, whole_log = train("whole")
    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "resumed/checkpoint-3")
    resumed, resumed_log = train("resumed")
    np.testing.assert_allclose(resumed_log, whole_log, rtol=1e-5)
    assert whole_log[-1][2] < whole_log[0][2]
    steps = whole.train_dataset.pipeline.num_steps or 9
    assert whole.train_dataset.state_dict()["step"] == resumed.train_dataset.state_dict()["step"] == steps
    assert resumed.train_dataset.stats().batches == steps - 3 * whole.args.gradient_accumulation_steps


def test_the_trainer_evaluates_on_a_loader_again_and_again(text, tmp_path):
    model, loader = support.tiny_llama(), loader_of(text, shuffle=False)
    expected = np.mean([model(**batch).loss.item() for batch in loader])
    trainer = Trainer(model, arguments(tmp_path), eval_dataset={"val": loader})
    assert [trainer.evaluate()["eval_val_loss"] for _ in range(2)] == pytest.approx([expected] * 2)


def test_the_trainer_refuses_what_would_repeat_or_misread_data(text, tmp_path):
    model, loader = support.tiny_llama(), loader_of(text)
    with pytest.raises(jaxdata.ConfigError, match="3 times through the same"):
        Trainer(model, arguments(tmp_path), train_dataset=loader).train()
    with pytest.raises(jaxdata.ConfigError, match='convention="huggingface"'):
        Trainer(model, arguments(tmp_path), train_dataset=Loader(loader.pipeline)).train()
    with pytest.raises(jaxdata.ConfigError, match=r"use jaxdata\.torch\.Trainer"):
        transformers.Trainer(model, arguments(tmp_path), train_dataset=loader).train()
    plain = [{"input_ids": [2, 3], "labels": [2, 3]}]
    Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=plain).train()
    with pytest.raises(jaxdata.StateError, match="holds no state"):
        Trainer(model, arguments(tmp_path, max_steps=2), train_dataset=loader).train(resume_from_checkpoint=True)


def tiny_model(kind):
    sizes = {"vocab_size": support.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
    attention = sizes | {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = {
        "llama": lambda: transformers.LlamaConfig(**attention),
        "mixtral": lambda: transformers.MixtralConfig(**attention, num_local_experts=4),
        "lfm2": lambda: transformers.Lfm2Config(**attention, layer_types=["conv", "full_attention"]),
        "bloom": lambda: transformers.BloomConfig(**sizes, n_head=2),
        "mamba": lambda: transformers.MambaConfig(**sizes, state_size=4),
    }[kind]()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("kind", "mixes"), [("llama", False), ("mixtral", False), ("lfm2", True), ("bloom", True), ("mamba", True)]
)
def test_a_model_trains_as_on_its_documents_alone_or_is_refused_with_the_way_to(text, tmp_path, kind, mixes):
    model, alone, loader = tiny_model(kind), tiny_model(kind), loader_of(text, rows=2, source_ids=True)
    texts = {row["id"]: torch.tensor([[*row["text"], support.EOS]]) for row in support.documents()}
    documents = [texts[id] for row in loader.pipeline.explain(0) for id in row]
    targets = sum(each.shape[1] - 1 for each in documents)
    loss = sum(alone(input_ids=each, labels=each).loss * (each.shape[1] - 1) for each in documents) / targets
    loss.backward()

    plain_descent = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    trainer = Trainer(model, arguments(tmp_path, max_steps=1, **plain_descent), train_dataset=loader)
    if mixes:
        with pytest.raises(jaxdata.ConfigError, match=r'mixes packed documents.*convention="huggingface_padded"'):
            trainer.train()
        trainer = Trainer(model, trainer.args, train_dataset=Loader(loader.pipeline, convention="huggingface_padded"))
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert len(documents) > 2
    for after, before in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-6, rtol=1e-3)


def test_evaluation_keeps_documents_apart_too(tmp_path):
    rows = support.documents(3)
    model, loader = tiny_model("lfm2"), loader_of(support.write_text(tmp_path / "text", rows), shuffle=False)
    trainer = Trainer(model, arguments(tmp_path))
    with pytest.raises(jaxdata.ConfigError, match="mixes packed documents"):
        trainer.evaluate(loader)
    logits = trainer.predict(Loader(loader.pipeline, convention="huggingface_padded")).predictions
    by_id = {row["id"]: row["text"] for row in rows}
    for own, id in zip(logits, [id for row in loader.pipeline.explain(0) for id in row], strict=True):
        expected = model(torch.tensor(by_id[id])[None]).logits[0].detach()
        np.testing.assert_allclose(own[: len(expected)], expected, atol=1e-6)


@pytest.mark.parametrize("convention", [None, "maxtext"])
@pytest.mark.parametrize("gives_logits", [True, False])
def test_a_loss_of_ones_own_is_refused_if_it_forgets_the_mask(text, tmp_path, convention, gives_logits):
    class OwnLoss(Trainer):
        def compute_loss(self, model, batch, return_outputs=False, **_):
            segments = batch["inputs_segmentation" if convention else "segment_ids"]
            targets = batch["targets"].masked_fill(batch.get("targets_segmentation", segments) == 0, -100)
            outputs = model(batch["inputs"], attention_mask=attention_mask(segments) if self.masks else None)
            loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), targets.flatten())
            return (loss, outputs) if return_outputs and gives_logits else loss

    def train(masks, mode="pack"):
        loader = Loader(jaxdata.Pipeline.from_config(support.text_config(text, mode=mode)), convention=convention)
        trainer = OwnLoss(support.tiny_llama(), arguments(tmp_path, max_steps=1, save_strategy="no"), None, loader)
        trainer.masks = masks
        return trainer.train().global_step

    assert train(masks=True) == train(masks=False, mode="pad") == 1
    with pytest.raises(jaxdata.ConfigError, match="mixes packed documents"):
        train(masks=False)
