# SNAC's three levels as seven tokens a frame.
sources: [{path: ../data/snac}]
layout: {name: orpheus}
batch: {mode: pack, rows: 16, length: 8192}
