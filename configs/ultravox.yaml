# Chats with clips in them, converted with the tokenizer of Ultravox.
# The model's audio inputs are jaxdata.layouts.clip_features(batch, "ultravox").
sources: [{path: ../data/audio_chats}]
layout: ultravox
batch: {mode: pad, rows: 8, length: 1024, side_lengths: {clips: 2}}
