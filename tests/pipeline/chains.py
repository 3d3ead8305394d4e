"""Random chains of resumes, stages and changes, checked against a model of what each example is owed.

Every token names its example, so the examples are counted from the batch arrays alone.
To run many: python -m tests.pipeline.chains FIRST_SEED END_SEED [FOLDER]
"""

import collections
import copy
import itertools
import logging
import math
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxdata
from jaxdata.history import handover
from jaxdata.pipeline.preview import sightings
from jaxdata.plan import order
from tests.pipeline.chain_data import EXAMPLES, SIZES, STEPS, Dataset
from tests.runs import assert_same, joined, saved

WITH_REFERENCE, TARGET, FIRST_CODE = 1, 2, 10
SPEECH = {
    "parts": [
        {"tokens": [WITH_REFERENCE], "when": "reference"},
        {"codes": "codes", "reference": True, "offset": FIRST_CODE},
        {"tokens": [TARGET]},
        {"codes": "codes", "offset": FIRST_CODE},
    ]
}
LENGTHS = {"speech": [32, 40, 64], "skip": [8, 12, 16], "split": [4, 5, 9, 20], "stream": [5, 9, 30]}
"""By what becomes of an example: it is laid out whole, skipped if it is too long, split, or cut by a stream."""


class Chain:
    def __init__(self, folder, seed):
        self.folder, self.random = Path(folder), random.Random(seed)
        self.form, self.mixed = self.random.choice(["speech", *LENGTHS]), self.random.random() < 0.5
        self.config = self._first_config(seed)
        self.datasets, self.paused = {}, {}
        """By corpus: the dataset of each source that the run has had, and the config of those that it has dropped."""
        for _ in range(self.random.randint(1, 3)):
            self._list_source()
        self.config["stages"] = self._stages(0)
        self.first_epochs = {number: 0 for dataset in self.datasets.values() for number in dataset.numbers}
        """The epoch with which each example joined the run."""
        self.may_miss = set()
        """Examples that the run need not give in every epoch."""
        self.seen, self.batches, self.log = collections.Counter(), {}, [copy.deepcopy(self.config)]
        self.state, self.in_subset = self._pipeline().first_state, None
        if "subset" in self.config:
            whole = self._pipeline(self.config | {"stages": [], "epochs": 1})
            self.in_subset = {token for batch in whole.host_batches(threads=0) for token in self._count(batch)}

    def run(self):
        changes = [self.resume, self.rows, self.length, self.weights, self.epochs, self.skip, self.stages]
        changes += [self.remove, self.remove, self.loosen, self.move, self.move, self.reorder, self.drop]
        changes += [self.add_source, self.add_source, self.add_second_view] * ("subset" not in self.config)
        for change in self.random.choices(changes, k=self.random.randint(2, 6)):
            self.take(self.random.choice([0, 1, 2, 2, 5, 5, 12, 40, None]))
            self.log.append((self.state["step"], change.__name__))
            change()
        self.take(self.random.choice([0, 3]))
        self.finish()
        self.check_counts()
        self.check_history()

    def take(self, steps):
        """From the state, in a new pipeline on some number of hosts."""
        hosts, pipeline = self.random.choice([1, 1, 1, 2]), self._pipeline(state=self.state)
        iterators = [iter(pipeline.host_batches(host, hosts, threads=0)) for host in range(hosts)]
        for step, shares in enumerate(itertools.islice(zip(*iterators, strict=True), steps), self.state["step"]):
            self.batches[step] = batch = joined(shares)
            assert batch["segment_ids"].shape in pipeline.shapes
            self.seen.update(self._count(batch))
        self.state = saved(iterators[-1])

    def finish(self):
        """Gives every source a weight for good and a whole number of epochs, and runs to the end."""
        self.config["epochs"] = math.ceil(self.config["epochs"])
        for stage in self.config["stages"]:
            stage["weights"] = {name: weight or 1 for name, weight in stage["weights"].items()}
        self.weights(least=1)
        self.take(None)

    # Changes

    def resume(self):
        pass

    def rows(self):
        self.config["batch"] |= {"rows": self._rows(), "balance": self.random.choice([None, "attention"])}
        self._carry_into_begun_stages("rows")
        self._change()

    def length(self):
        self.config["batch"]["length"] = self._length()
        self._carry_into_begun_stages("length")
        self._change()

    def weights(self, least=0):
        if self.mixed:
            for number, source in enumerate(self.config["sources"]):
                source["weight"] = self._weight(least if number else 1)
            for stage in self.config["stages"][: self.state.get("stage", 0)]:
                stage["weights"] = {}
            self._keep_a_weight()
            self.config["mix"]["by"] = self.random.choice([self.config["mix"]["by"], "examples", "positions"])
        self._change()

    def epochs(self):
        self.config["epochs"] = min(self.config["epochs"] + self.random.choice([0.5, 1]), 3)
        self._change()

    def stages(self):
        self.config["stages"] = self._stages(self.state["step"])
        self._change()

    def skip(self):
        """What the skipped steps would have held counts as seen."""
        steps = self.random.randint(1, 6)
        for batch in itertools.islice(self._pipeline(state=self.state).host_batches(threads=0), steps):
            self.seen.update(self._count(batch))
        self._change(steps)

    def remove(self):
        """Tightens the filter at the top, or that of one source."""
        source = self.random.choice(self.config["sources"])
        dataset = self.datasets[_corpus(source)]
        name, filter = self.random.choice(["group", "id", "score"]), source["filter"]
        if name == "score":
            least = self.config["filter"].get("score", {"min": 0})["min"]
            self.config["filter"]["score"] = {"min": min(least + 1, 1 if "subset" in self.config else 3)}
        elif name == "id" and dataset.corpus < 2:
            numbers = self.random.sample(dataset.numbers, self.random.choice([1, 12]))
            filter.setdefault("id", {"not": []})["not"] += [f"e{number}" for number in numbers]
        else:
            filter = self.random.choice([filter, self.config["filter"]]) if "r" not in dataset.steps else filter
            filter.setdefault("group", {"not": []})["not"].append(dataset.group(self.random.choice([0, 1])))
        self._change()

    def loosen(self):
        """Forgets one condition. That is refused exactly if it would bring an example back."""
        config = copy.deepcopy(self.config)
        filters = [each["filter"] for each in (config, *config["sources"]) if each["filter"]]
        if filters:
            filter = self.random.choice(filters)
            del filter[self.random.choice(sorted(filter))]
            self._attempt(config, self.datasets)

    def move(self):
        """Onto a dataset that was appended to or derived. New names for the speakers need a new filter."""
        config = copy.deepcopy(self.config)
        source = self.random.choice(config["sources"])
        old = self.datasets[_corpus(source)]
        steps = [step for step in STEPS.get(old.steps, "") if step != "a" or "subset" not in config]
        if not steps:
            return
        new = old.after(self.random.choice(steps))
        source["path"], datasets = new.path, self.datasets | {new.corpus: new}
        running = self._running_epoch(new.corpus)
        if not self._attempt(config, datasets):
            names = [name for each in (config, source) for name in each["filter"].get("group", {"not": []})["not"]]
            source["filter"]["group"] = {"not": [name.replace("speaker", "voice") for name in names]}
            assert self._attempt(config, datasets)
        if new.steps.endswith("a"):
            self._join(new, running)

    def reorder(self):
        self.random.shuffle(self.config["sources"])
        self._change()

    def drop(self):
        sources = self.config["sources"]
        if len(sources) > 1:
            source = sources.pop(self.random.randrange(len(sources)))
            self.paused[_corpus(source)] = source, copy.deepcopy(self.config["filter"])
            if not self.mixed:
                self.may_miss.update(self.datasets[_corpus(source)].numbers)
            for stage in self.config["stages"]:
                stage["weights"].pop(source["name"], None)
            self._keep_a_weight()
            self._change()

    def add_source(self):
        """A new one, or one that was dropped, with all the conditions that held for it then."""
        if self.paused:
            _, (source, top) = self.paused.popitem()
            names = [name for each in (top, source["filter"]) for name in each.get("group", {"not": []})["not"]]
            source["filter"] |= {"group": {"not": names}} if names else {}
            self.config["sources"].insert(0, source)
            self._change()
        elif len(self.datasets) < len(SIZES):
            dataset, running = self._list_source(), self._running_epoch(len(self.datasets) - 1)
            self._change()
            self._join(dataset, running)

    def add_second_view(self):
        """A second source on the original of a dataset would bring back what was derived away."""
        config, dataset = copy.deepcopy(self.config), self.datasets[_corpus(self.config["sources"][0])]
        original = dataset._replace(steps="")
        source = {"name": "view", "path": original.path, "weight": 1, "filter": {}}
        lost = [each for each in original.numbers if each not in dataset.numbers and each in self.ever_wanted]
        if self.mixed and any(_passes(config, source, original, number) for number in lost):
            with pytest.raises(jaxdata.StateError, match="bring back"):
                jaxdata.Pipeline.from_config(config | {"sources": [*config["sources"], source]}).change(self.state)

    # Checks

    def check_counts(self):
        for number, first_epoch in self.first_epochs.items():
            owed = max(self.config["epochs"] - first_epoch, 0)
            for token in self._tokens(number):
                if number not in self.wanted or number in self.may_miss:
                    assert self.seen[token] <= owed, (number, self.seen[token], owed)
                else:
                    in_run = self.in_subset is None or token in self.in_subset
                    assert self.seen[token] == owed * in_run, (number, self.seen[token], owed)

    def check_history(self):
        """The last state still tells what earlier steps held, and which steps held an example."""
        pipeline = self._pipeline(state=self.state)
        for step in self.random.sample(sorted(self.batches), min(len(self.batches), 2)):
            assert [id for row in pipeline.explain(step) for id in row] == self._ids(self.batches[step])
            if not any(dataset.steps.strip("a") for dataset in self.datasets.values()):
                assert_same(pipeline.batch_at(step), self.batches[step])
        number = self.random.choice(sorted(self.first_epochs))
        found = sightings(pipeline, f"e{number}", math.inf)["sightings"]
        steps = {each["step"] for each in found if each["role"] == "target"}
        assert steps == {step for step, batch in self.batches.items() if number in self._numbers(batch)}, number

    def _numbers(self, batch):
        """The examples of a batch. In a stream, that includes one of which it only has a target."""
        targets = batch["labels"][batch["labels"] >= 0] // 32 if self.form == "stream" else []
        return {*targets, *(int(id[1:]) for id in self._ids(batch))}

    def _ids(self, batch):
        lasts = (batch["segment_ids"] > 0) & (np.diff(batch["segment_ids"], append=0) != 0)
        tokens = batch["input_ids"][lasts]
        return [f"e{each}" for each in (tokens - FIRST_CODE if self.form in ("speech", "skip") else tokens // 32)]

    def _tokens(self, number):
        """What is counted of an example."""
        text = EXAMPLES[number]["text"]
        return {"stream": text, "split": text[1:]}.get(self.form, [number])

    def _count(self, batch):
        """The examples of a batch, or the tokens of its texts. None of them may have been removed."""
        segments = batch["segment_ids"]
        if self.form in ("stream", "split"):
            tokens = batch["labels"][batch["labels"] >= 0].tolist()
            tokens += batch["input_ids"][segments[:, 0] > 0, 0].tolist() if self.form == "stream" else []
            assert {token // 32 for token in tokens} <= self.wanted
            return tokens
        tokens, numbers = batch["input_ids"][segments > 0].tolist(), []
        edges = np.flatnonzero(batch["positions"][segments > 0] == 0).tolist()
        for first, end in itertools.pairwise([*edges, len(tokens)]):
            marker = tokens.index(TARGET, first, end)
            number = tokens[end - 1] - FIRST_CODE
            assert tokens[marker + 1 : end] == [tokens[end - 1]] * len(EXAMPLES[number]["codes"])
            assert number in self.wanted, number
            self._check_reference(number, tokens[marker - 1] - FIRST_CODE if marker > first else None)
            numbers.append(number)
        return numbers

    def _check_reference(self, number, reference):
        if self.config.get("reference") != "same_group":
            named = self.config.get("reference") and number - 3 in self.wanted_by_name
            assert reference == (number - 3 if named else None), (number, reference)
        elif reference is not None:
            assert reference != number and EXAMPLES[reference]["group"] == EXAMPLES[number]["group"]
            assert reference in self.wanted, reference
        else:
            assert number >= 1000, number  # only the small sources have speakers with one example

    # The model

    def _wanted(self, config, datasets, by_name=False):
        listed = [(source, datasets[_corpus(source)]) for source in config["sources"]]
        return {each for own, data in listed for each in data.numbers if _passes(config, own, data, each, by_name)}

    def _attempt(self, config, datasets):
        """Makes a change unless it would bring an example back, as a target or as a named reference."""
        known = {number for dataset in self.datasets.values() for number in dataset.numbers}
        returning = self._wanted(config, datasets) - self.wanted
        if isinstance(config.get("reference"), dict):
            returning |= self._wanted(config, datasets, by_name=True) - self.wanted_by_name
        if returning & known:
            with pytest.raises(jaxdata.StateError, match="bring back"):
                jaxdata.Pipeline.from_config(config).change(self.state)
            return False
        if config["filter"].get("score") != self.config["filter"].get("score") and self.paused:
            return False  # a dropped source could not return under this bound
        self.config, self.datasets = config, datasets
        self._change()
        return True

    def _pipeline(self, config=None, state=None):
        self.wanted, self.wanted_by_name = (self._wanted(self.config, self.datasets, each) for each in (False, True))
        self.ever_wanted = getattr(self, "ever_wanted", set()) | self.wanted
        if self.form == "skip":
            lengths = [each["batch"].get("length", 99) for each in (self.config, *self.config["stages"])]
            self.may_miss.update(each for each, row in EXAMPLES.items() if len(row["codes"]) >= min(lengths))
        return jaxdata.Pipeline.from_config(config or self.config, state=state)

    def _change(self, skip_steps=0):
        changed = self._pipeline().change(self.state, skip_steps=skip_steps)
        assert self.state["step"] <= changed.first_step <= self.state["step"] + skip_steps
        self.state = saved(iter(changed.host_batches()))

    def _running_epoch(self, corpus):
        """The last epoch of which a corpus's stream has delivered an example, or -1."""
        peers = [number for number in self.first_epochs if not self.mixed or number // 1000 == corpus]
        times = {number: max(self.seen[token] for token in self._tokens(number)) for number in peers}
        return max((self.first_epochs[number] + count - 1 for number, count in times.items() if count), default=-1)

    def _join(self, dataset, running):
        """New data joins the running epoch, or one that the open window has reached. It never comes too late."""
        place = [source["path"] for source in self.config["sources"]].index(dataset.path)
        fingerprint = jaxdata.open(dataset.path).fingerprint
        epoch = next(version[0] for version in self.state["snapshots"][place] if version[1] == fingerprint)
        assert running <= epoch < self.config["epochs"], (running, epoch)
        self.first_epochs = dict.fromkeys(dataset.numbers, epoch) | self.first_epochs

    # Random configs

    def _first_config(self, seed):
        pick, is_text = self.random.choice, self.form in ("split", "stream")
        mode = "stream" if self.form == "stream" else pick(["pack", "pad", "bucket"])
        orders = [True, False, {"block": 8}, {"pool": 16}, {"pool": 48}, {"pool": 32, "block": 4}]
        orders += [{"order": "stored", "pool": 32}, *["id_hash"] * (not self.mixed and mode != "stream")]
        labels = "shifted" if mode == "stream" else pick(["shifted", "unshifted"])
        config = {
            "seed": seed,
            "epochs": pick([1, 1, 1.5, 2]),
            "batch": {"mode": mode, "rows": self._rows(), "length": self._length()},
            "layout": {"parts": [{"text": "text"}], "labels": labels} if is_text else SPEECH,
            "shuffle": pick(orders),
            "filter": pick([{}, {"score": {"min": 1}}, {"group": {"not": ["speaker-4"]}}]),
            "too_long": self.form if self.form in ("skip", "split") else "error",
            "sources": [],
        }
        config |= {"reference": pick([None, "same_group", {"field": "previous"}])} if self.form == "speech" else {}
        config |= {"mix": {"by": pick(["examples", "positions"])}} if self.mixed else {}
        return config | ({"subset": 0.7} if self.random.random() < 0.15 else {})

    def _list_source(self):
        dataset = self.datasets[len(self.datasets)] = Dataset(self.folder, len(self.datasets))
        source = {"name": f"corpus{dataset.corpus}", "path": dataset.path, "filter": {}}
        place = self.random.randint(0, len(self.config["sources"]))
        self.config["sources"].insert(place, source | ({"weight": self._weight(1)} if self.mixed else {}))
        return dataset

    def _stages(self, step):
        stages, positions = [], 0
        for _ in range(self.random.choice([0, 0, 1, 3])):
            step, positions = step + self.random.randint(1, 8), positions + self.random.randint(1, 1500)
            batch = self.random.choice([{"rows": self._rows()}, {"length": self._length()}])
            names = [source["name"] for source in self.config["sources"][1:] if self.mixed]
            weights = {name: self.random.choice([0, 0.1, 4]) for name in names}
            stages.append(
                self.random.choice([{"step": step}, {"positions": positions}]) | {"batch": batch, "weights": weights}
            )
        self.config["stages"] = stages
        self._keep_a_weight()
        return stages

    def _carry_into_begun_stages(self, key):
        """A new value that such a stage overrules would be refused."""
        for stage in self.config["stages"][: self.state.get("stage", 0)]:
            stage["batch"][key] = self.config["batch"][key]

    def _keep_a_weight(self):
        """A config needs a source with a weight at the start and in each stage."""
        first = self.config["sources"][0]
        if self.mixed:
            first["weight"] = first["weight"] or 1
            for stage in self.config["stages"]:
                stage["weights"].pop(first["name"], None)

    def _rows(self):
        return self.random.choice([8, 16, 36, 64])

    def _length(self):
        return self.random.choice(LENGTHS[self.form])

    def _weight(self, least):
        weight = self.random.choice([least, 1, 5, 0.05])
        return self.random.choice([weight, weight, {0: 1, self.random.randint(1, 60): weight}])


def _corpus(source):
    return int(source["name"].removeprefix("corpus"))


def _passes(config, source, dataset, number, by_name=False):
    names = {"id": f"e{number}", "group": dataset.group(number)}
    for filter in (config["filter"], source["filter"]):
        if any(value in filter[name]["not"] for name, value in names.items() if name in filter):
            return False
    return by_name or EXAMPLES[number]["score"] >= config["filter"].get("score", {"min": 0})["min"]


def run_chain(folder, seed):
    chain = Chain(folder, seed)
    try:
        # In every third chain a window ends with its pool, as it does where pools have their real size.
        with (
            mock.patch.object(handover, "_MOST_LINKS", 1 + seed % 4),
            mock.patch.object(order, "LARGE_POOL", order.LARGE_POOL if seed % 3 else 8),
        ):
            chain.run()
    except BaseException as error:
        error.add_note(f"Chain {seed}: {chain.log}")
        raise


if __name__ == "__main__":
    logging.getLogger("jaxdata").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder, seeds, failed = Path(sys.argv[3] if len(sys.argv) > 3 else scratch), range(*map(int, sys.argv[1:3])), 0
        for seed in seeds:
            try:
                run_chain(folder, seed)
            except (Exception, pytest.fail.Exception):
                failed += 1
                logging.exception("Chain %d failed", seed)
        print(f"{len(seeds) - failed} passed, {failed} failed")
        sys.exit(failed > 0)
