# Parquet with embedded audio, to Mimi codes and latents. Needs the `audio` extra.
source: ../../data/audio/*.parquet
output: ../../data/speech
id: id
group: speaker
split: {val: 0.1, test: 0.1}
listening: 4                  # held-out clips per split that are also kept as WAV
fields:
  text: {kind: text, tokenizer: openai-community/gpt2}
  codes:
    kind: codes
    from: audio
    codec: kyutai/mimi
    codebooks: 8
    codec_options: {device: auto, max_clip_bytes: 16777216}
  latents: {kind: latents, from: audio, codec: kyutai/mimi, dtype: float16}
