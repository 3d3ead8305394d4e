# WebDataset shards whose samples are <key>.codes.npy and <key>.json. Paths start at this file.
source: shards/*.tar
output: data/speech
id: __key__
group: json.speaker             # a speaker stays within one split
split: {val: 0.05, test: 0.05}  # the rest is train
fields:
  text: {kind: text, from: json.text, tokenizer: openai-community/gpt2}
  codes: {kind: codes, from: codes.npy, codebooks: 8, codebook_size: 2048, frame_rate: 12.5}
