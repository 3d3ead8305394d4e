# A Lhotse Shar folder whose cuts have a custom array `codes`.
source: ../../data/shar
output: ../../data/speech
fields:
  text: {kind: text, tokenizer: openai-community/gpt2}
  codes: {kind: codes, codebook_size: 1024}
  duration: {kind: number}
