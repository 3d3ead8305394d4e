# A chat beside a channel per codebook. convert/indexed_manifest.yaml makes the two text fields that it reads.
sources: [{path: ../data/moss}]
layout: {name: moss_delay}
reference: {codes: ref_codes}
batch: {mode: pack, rows: 32, length: 4096}
