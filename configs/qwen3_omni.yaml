# Chats with clips in them, converted with the tokenizer of Qwen3-Omni.
# The model's inputs are jaxdata.layouts.audio_chat_inputs(batch, "qwen3_omni").
sources: [{path: ../data/audio_chats}]
layout: qwen3_omni
batch: {mode: pack, rows: 4, length: 2048, side_lengths: {clips: 16}}
