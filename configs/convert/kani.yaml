# A Kani trainer's dataset_config.yaml, as it stands.
source: ../../data/dataset_config.yaml
output: ../../data/kani
tokenizer: ../../models/kani  # your model's: a folder or a hub name
options: {seed: 42}           # of the max_len subsets
