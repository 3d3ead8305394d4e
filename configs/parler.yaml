# Delayed codebooks, with the transcript and the voice's description in arrays of their own.
sources: [{path: ../data/parler}]
layout: {name: parler, description: description}
batch: {mode: bucket, rows: 8, length: 2600, side_lengths: {prompt: 400, encoder: 200}}
