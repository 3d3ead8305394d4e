# Text documents, one JSON object a line. Paths start at this file.
source: shards/*.jsonl
output: data/text
store: tensorstore
split: {val: 0.001}
fields:
  text: {kind: text, tokenizer: openai-community/gpt2}
