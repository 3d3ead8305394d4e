# Normalised frames for flow matching. Every number, category and vector field is a condition.
sources: [{path: ../data/latents}]
layout: {name: latent}
dropout: {all: 0.1}          # for classifier-free guidance
random_key: true
batch: {mode: bucket, rows: 8, length: 2048}
epochs: null
