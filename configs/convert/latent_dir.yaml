# Folders of latents, each with an index.jsonl. They merge in this order.
source: [../../data/latents-a, ../../data/latents-b]
output: ../../data/latents
tokenizer: bytes              # or a vocabulary file, or any tokenizer
