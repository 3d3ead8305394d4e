# Stereo calls with timed words, in stretches of 100 s at 12.5 frames a second. `crop: 1250` draws random ones instead.
sources: [{path: ../data/calls}]
layout: {name: moshi}
too_long: split
batch: {mode: pad, rows: 16, length: 1250}
