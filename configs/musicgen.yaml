# Random 30-second crops. `description: FIELD` adds the encoder's text, and `audio_channels: 2` is for stereo.
sources: [{path: ../data/music}]
layout: {name: musicgen}
crop: {frames: 1500}
batch: {mode: pad, rows: 32, length: 1504}
