"""Goes once round the loop that improves a TTS model: generate, score with Whisper, make pairs, and take DPO steps.

    jaxdata convert clips --output data/clips --tokenizer bytes --codec kyutai/mimi
    python examples/speech_dpo.py data/clips --output data/pairs

The model is a tiny Llama, which is first trained on the clips of up to a second, so that it runs on a CPU in a few
minutes. It needs the `codecs` extra.
"""

import argparse
import copy
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import transformers
from torchaudio.functional import edit_distance, resample

import converters
import jaxdata
from jaxdata.torch import Loader, pair_log_probs

START, END, FIRST_CODE = 256, 257, 258  # after the bytes of the text
LAYOUT = {
    "parts": [{"text": "text"}, {"tokens": START}, {"codes": "codes", "offset": FIRST_CODE}, {"tokens": END}],
    "loss": "audio",
}
PROMPT_LENGTH, MOST_TOKENS, BETA = 32, 104, 0.1


def logits_of(model: torch.nn.Module, batch: dict, half: str = "") -> torch.Tensor:
    """Without a mask or a cache, transformers keeps apart the stretches in which the positions count from 0."""
    return model(batch[f"{half}input_ids"], position_ids=batch[f"{half}positions"], use_cache=False).logits


def pretrained(pipeline: jaxdata.Pipeline, steps: int) -> torch.nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=pipeline.layout.vocab_size, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for batch in itertools.islice(Loader(pipeline, convention="huggingface"), steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def generate(model: torch.nn.Module, pipeline: jaxdata.Pipeline, prompts: dict) -> np.ndarray:
    """The tokens after each prompt. At each position, only those of its codebook may be sampled."""

    def only_allowed(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        allowed = pipeline.layout.allowed(ids.shape[1] - PROMPT_LENGTH)
        return scores.masked_fill(~torch.tensor(allowed), -torch.inf)

    inputs = {name: torch.tensor(prompts[name]).long() for name in ("input_ids", "attention_mask")}
    options = {"do_sample": True, "max_new_tokens": MOST_TOKENS, "eos_token_id": END, "pad_token_id": END}
    return model.generate(**inputs, **options, logits_processor=[only_allowed])[:, PROMPT_LENGTH:].numpy()


def whisper_judge(name: str) -> Callable[[list, list[str]], list[float]]:
    """A function that gives each sound's word error rate against its text."""
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def error_rates(sounds: list, texts: list[str]) -> list[float]:
        clips = [resample(torch.tensor(sound.samples), sound.sample_rate, 16_000) for sound in sounds]
        features = torch.stack([jaxdata.audio.log_mel(clip, whisper.config.num_mel_bins) for clip in clips])
        heard = tokenizer.batch_decode(whisper.generate(features, language="en", max_new_tokens=16), True)
        said, heard = ([tokenizer.normalize(text).split() for text in each] for each in (texts, heard))
        return [edit_distance(*words) / max(len(words[0]), 1) for words in zip(said, heard, strict=True)]

    return error_rates


def pairs_of(model: torch.nn.Module, pipeline: jaxdata.Pipeline, args: argparse.Namespace) -> Iterator[dict]:
    """For each prompt whose samples differ in their error rate, the best and the worst."""
    error_rates = whisper_judge(args.whisper)
    batches = pipeline.prompts(repeats=args.samples, keep=["text"], length=PROMPT_LENGTH)
    for prompts in itertools.islice(batches, args.prompts):
        generated = generate(model, pipeline, prompts)
        codes, errors = (
            pipeline.layout.decode(generated),
            error_rates(pipeline.layout.waveform(generated), prompts["text"]),
        )
        print(f"{prompts['text'][0]!r}: error rates {errors}")
        if min(errors) < max(errors):
            yield {"text": prompts["text"][0], "codes": codes[np.argmin(errors)], "worse": codes[np.argmax(errors)]}


def improve(model: torch.nn.Module, pairs: jaxdata.Pipeline, steps: int) -> None:
    reference, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.AdamW(model.parameters(), 1e-4)
    for step, batch in zip(range(steps), Loader(pairs), strict=False):
        own, before = (
            pair_log_probs(pairs.description, batch, logits_of(each, batch), logits_of(each, batch, "rejected_"))
            for each in (model, reference)
        )
        margins = (own.chosen - before.chosen) - (own.rejected - before.rejected)
        loss = -torch.nn.functional.logsigmoid(BETA * margins[own.present]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: DPO loss {loss.item():.4f} on {own.present.sum()} pairs")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--output", required=True, help="where the dataset of pairs goes")
    parser.add_argument("--whisper", default="openai/whisper-tiny")
    parser.add_argument("--pretraining-steps", type=int, default=300)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=4, help="for each prompt")
    parser.add_argument("--steps", type=int, default=3, help="of DPO")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    config = {"layout": LAYOUT, "batch": {"rows": args.samples, "length": 128}, "epochs": None}
    clips = jaxdata.Pipeline.from_config(config | {"sources": [args.dataset], "filter": {"duration": {"max": 1}}})
    model = pretrained(clips, args.pretraining_steps)

    rows = list(pairs_of(model, clips, args))
    if not rows:
        raise SystemExit("All samples of each prompt were equally good. Raise --prompts or --samples.")
    codes = {"kind": "codes", "codebook_size": jaxdata.open(args.dataset).fields["codes"].size, "axes": "frames_first"}
    fields = {"text": {"kind": "text", "tokenizer": "bytes"}, "codes": codes, "worse": codes}
    converters.convert({"source": iter(rows), "output": args.output, "fields": fields, "overwrite": True})

    pair_config = {"sources": [args.output], "layout": LAYOUT | {"pair": {"codes": "worse"}}}
    improve(
        model, jaxdata.Pipeline.from_config(config | pair_config | {"batch": {"rows": 2, "length": 256}}), args.steps
    )


if __name__ == "__main__":
    main()
