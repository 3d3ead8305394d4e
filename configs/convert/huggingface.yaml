# A Hugging Face dataset: a save_to_disk folder, or hf://owner/name with the `datasets` extra.
source: ../../data/saved-dataset
output: ../../data/text
options: {split: train}       # also `name` (the dataset's config) and `revision`; default: every split
fields:
  text: {kind: text, tokenizer: openai-community/gpt2}
