# One codebook of 65,536 after a prompt of phonemes.
sources: [{path: ../data/neucodec}]
layout: {name: neutts}
batch: {mode: pack, rows: 32, length: 2048}
