# Parquet with a column for each codebook, and a language tag before the text. Paths start at this file.
source: shards/*.parquet
output: data/speech
fields:
  text: {kind: text, tokenizer: openai-community/gpt2, language_tag: en_us}
  codes:
    kind: codes
    from: [nano_layer_1, nano_layer_2, nano_layer_3, nano_layer_4]
    codebook_size: 4032
    frame_rate: 12.5
