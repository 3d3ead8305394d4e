# Four interleaved codebooks in the language model's vocabulary.
sources: [{path: ../data/kani}]
layout: {name: kani, base: 64400}
filter: {duration: {max: 30}}
batch: {mode: pack, rows: 32, length: 4096}
