# Chats with clips in them, converted with the tokenizer of Ultravox.
# The model's inputs are jaxdata.layouts.audio_chat_inputs(batch, "ultravox").
sources: [{path: ../data/audio_chats}]
layout: ultravox
batch: {mode: pad, rows: 8, length: 1024, side_lengths: {clips: 2}}
