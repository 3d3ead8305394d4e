# A Higgs trainer's cache: tokens/, tokens.jsonl, pairs.jsonl and tokens.stats.json.
# Train on it with `reference: {field: ref_id}`.
source: ../../data/higgs-cache
output: ../../data/higgs
