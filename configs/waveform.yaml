# Two-second crops at 16 kHz, new ones in each epoch. Convert with `audio: {kind: audio, sample_rate: 16000}`.
sources: [{path: ../data/audio}]
layout: {name: waveform, counters: false}   # no ids and positions for each sample
crop: {frames: 32000}        # a frame of a waveform is a sample
batch: {mode: pad, rows: 32, length: 32000}
epochs: null
