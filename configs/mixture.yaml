# Two corpora in object storage, weighted by positions, with more of the second from step 50,000 on.
sources:
  - {path: s3://bucket/audiobooks, weight: 3}
  - {path: s3://bucket/podcasts, weight: {0: 1, 50000: 3}}
mix: {by: positions}
layout: {name: higgs_v3}
reference: same_group
shuffle: {block: 256}
batch: {mode: pack, rows: 256, length: 4096}
epochs: null
