"""The codec presets in plain numpy, one example at a time, written from the models' descriptions.

The tests compare the kernel with these, and the benchmarks give them to the loaders that jaxdata is timed against.
"""

import numpy as np

IGNORE = -100
HIGGS = {"tts": 151667, "audio": 151670, "text": 151672, "ref_audio": 151679, "ref_text": 151680}


def ints(*pieces):
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe")


def delayed(codes, delays, before, after):
    out = np.full((len(codes) + max(delays), len(delays)), after, np.int32)
    for k, delay in enumerate(delays):
        out[:delay, k] = before
        out[delay : delay + len(codes), k] = codes[:, k]
    return out


def higgs_v3(text, codes, ref_text=(), ref_codes=None, size=1024):
    frames, width = codes.shape
    head, reference = [[HIGGS["tts"]]], None
    if ref_codes is not None:
        reference = delayed(ref_codes, range(width), size, size + 1)
        head += [[HIGGS["ref_text"]], ref_text] if len(ref_text) else []
        head += [[HIGGS["ref_audio"]], np.zeros(len(reference), np.int32)]
    text_ids = ints(*head, [HIGGS["text"]], text, [HIGGS["audio"]], np.zeros(frames + width - 1, np.int32))
    start = len(text_ids) - frames - width + 1
    audio, mask = np.zeros((len(text_ids), width), np.int32), np.zeros(len(text_ids), bool)
    audio[start:], mask[start:] = delayed(codes, range(width), size, size + 1), True
    if reference is not None:
        end = start - len(text) - 2
        audio[end - len(reference) : end], mask[end - len(reference) : end] = reference, True
    labels = np.full_like(audio, IGNORE)
    for k in range(width):
        labels[start - 1 + k : start - 1 + k + frames, k] = codes[:, k]
        labels[start - 1 + k + frames, k] = size + 1
    return {"text_ids": text_ids, "audio_codes": audio, "audio_mask": mask, "labels": labels}


def kani(text, codes):
    kept = codes[np.append(True, (codes[1:] != codes[:-1]).any(axis=1))]
    audio = (kept + (64410 + 4032 * np.arange(4))).ravel()
    ids = ints([64403], text, [2, 64404, 64405, 64401], audio, [64402, 64406])
    return {"input_ids": ids, "labels": ids}


def orpheus(text, codes):
    kept = codes[np.append(True, codes[1:, 0] != codes[:-1, 0])]
    audio = (kept + (128266 + 4096 * np.arange(7))).ravel()
    ids = ints([128259], text, [128009, 128260, 128261, 128257], audio, [128258, 128262])
    return {"input_ids": ids, "labels": ids}


def _speech_after(prompt, start, codes, base, end):
    ids = ints(*prompt, [start], codes[:, 0].astype(np.int32) + base, [end])
    labels = ids.copy()
    labels[: -len(codes) - 2] = IGNORE
    return {"input_ids": ids, "labels": labels}


def llasa(text, codes):
    return _speech_after([[128258], text, [128259]], 128260, codes, 128264, 128261)


def _utf8(text):
    return np.frombuffer(text.encode(), np.uint8)


NEUTTS_SPECIALS = {
    "user: Convert the text to speech:": _utf8("user: Convert the text to speech:").tolist(),
    "\nassistant:": _utf8("\nassistant:").tolist(),
    "<|TEXT_PROMPT_START|>": 301,
    "<|TEXT_PROMPT_END|>": 302,
    "<|SPEECH_GENERATION_START|>": 303,
    "<|SPEECH_GENERATION_END|>": 304,
    "<|speech_0|>": 1000,
}


def neutts(text, codes):
    prompt = [_utf8("user: Convert the text to speech:"), [301], text, [302], _utf8("\nassistant:")]
    return _speech_after(prompt, 303, codes, 1000, 304)


MOSS_SPECIALS = {text: _utf8(text).tolist() for text in ("\n", "assistant\n")}


def _moss(text, codes, delays, start, end, start_is_label):
    block = delayed(codes, delays, 1024, 1024)
    slots = np.full(len(block), 151662)
    slots[: len(codes)] = 151656
    ids = ints([151644], text, [151645, 10, 151644], _utf8("assistant\n"), [start], slots, [end, 151645, 10])
    first = len(ids) - 3 - len(block)
    rows = np.full((len(ids), 1 + len(delays)), 1024, np.int32)
    rows[:, 0], rows[first:-3, 1:] = ids, block
    labels = np.where(rows[1:] == 1024, IGNORE, rows[1:])
    labels[: first - 1 - start_is_label] = IGNORE
    return {"input_ids": rows[:-1], "labels": labels}


def moss_local(text, codes):
    return _moss(text, codes, [0] * codes.shape[1], 151669, 151670, False)


def moss_delay(text, codes):
    return _moss(text, codes, range(codes.shape[1]), 151652, 151653, True)


def musicgen(text, codes, size=2048):
    pattern = delayed(codes, range(1, codes.shape[1] + 1), size, size)
    labels = np.full_like(pattern, IGNORE)
    labels[:-1] = np.where(pattern[1:] == size, IGNORE, pattern[1:])
    return {"input_ids": pattern, "labels": labels}


def parler(text, codes):
    rows = delayed(ints(codes, np.full((1, codes.shape[1]), 1024)), range(1, codes.shape[1] + 1), 1025, 1024)
    labels = np.where((rows[1:] == 1025) | (rows[:-1] == 1024), IGNORE, rows[1:])
    return {"decoder_input_ids": rows[:-1], "labels": labels, "prompt_input_ids": ints(text)}


def dia(text, codes):
    frames = ints(np.full((1, 9), 1026), codes, np.full((1, 9), 1024))
    rows = delayed(frames, [0, *range(8, 16)], 1026, 1025)
    return {
        "decoder_input_ids": rows[:-1],
        "labels": np.where(rows[1:] > 1024, IGNORE, rows[1:]),
        "input_ids": ints(text),
    }


def csm(text, codes):
    ids = ints(text, np.full(len(codes), 128002), [128003])
    frames = np.full((len(ids), codes.shape[1]), -1, np.int32)
    frames[len(text) : -1], frames[-1] = codes, 0
    return {
        "input_ids": ids,
        "frame_codes": frames,
        "audio_mask": frames[:, 0] >= 0,
        "labels": np.where(frames < 0, IGNORE, frames),
    }


# The function, the codec's codebooks and their size, and the layout options that a `tokens` field needs.
PRESETS = {
    "higgs_v3": (higgs_v3, 8, 1024, {}),
    "kani": (kani, 4, 4032, {}),
    "moss_local": (moss_local, 12, 1024, {"specials": MOSS_SPECIALS, "text_after_reference": "text"}),
    "moss_delay": (moss_delay, 32, 1024, {"specials": MOSS_SPECIALS, "text_after_reference": "text"}),
    "orpheus": (orpheus, 7, 4096, {}),
    "llasa": (llasa, 1, 65536, {}),
    "neutts": (neutts, 1, 65536, {"specials": NEUTTS_SPECIALS}),
    "musicgen": (musicgen, 4, 2048, {}),
    "parler": (parler, 9, 1024, {}),
    "dia": (dia, 9, 1024, {}),
    "csm": (csm, 32, 2048, {}),
}
