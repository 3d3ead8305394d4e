# Parquet with codes as nested lists, [frames][codebooks] or [codebooks][frames]. Paths start at this file.
source: shards/*.parquet
output: data/speech
id: id
group: speaker
split: {val: 0.05}
fields:
  text: {kind: text, tokenizer: openai-community/gpt2}
  codes: {kind: codes, codebooks: 8, codebook_size: 2048, frame_rate: 12.5}
  language: {kind: category, from: lang}
