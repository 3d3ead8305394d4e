# Shards of token ids with their manifest.json.
source: ../../data/token-shards
output: ../../data/text
fields:
  text: {eos: 50256}          # your tokenizer's; without it the stream is one document
