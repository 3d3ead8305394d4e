# Convert the text with `tokenizer: bytes` and `tags: {"[S1]": 1, "[S2]": 2}`.
sources: [{path: ../data/dia}]
layout: {name: dia}
dropout: {text: 0.15}
batch: {mode: pad, rows: 16, length: 3072, side_lengths: {encoder: 1024}}
