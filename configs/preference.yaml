# Rows of `prompt`, `chosen` and `rejected`, for DPO. Both replies of a pair are in the same row, each in its own arrays.
sources: [{path: ../data/pairs}]
layout: preference
batch: {mode: pack, rows: 16, length: 4096}
