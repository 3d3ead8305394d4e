# Chats with clips in them, converted with the tokenizer of Gemma 4.
# The model's inputs are jaxdata.layouts.audio_chat_inputs(batch, "gemma4").
sources: [{path: ../data/audio_chats}]
layout: gemma4
batch: {mode: pack, rows: 4, length: 2048, side_lengths: {clips: 16}}
