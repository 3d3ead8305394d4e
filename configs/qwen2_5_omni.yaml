# Chats with clips in them, converted with the tokenizer of Qwen2.5-Omni.
# The model's inputs are jaxdata.layouts.audio_chat_inputs(batch, "qwen2_5_omni").
sources: [{path: ../data/audio_chats}]
layout: qwen2_5_omni
batch: {mode: pack, rows: 4, length: 2048, side_lengths: {clips: 16}}
