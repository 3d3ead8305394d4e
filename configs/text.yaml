# Documents as one stream of tokens. `mode: pack` keeps them whole.
sources: [{path: ../data/text}]
layout: {name: text}
batch: {mode: stream, rows: 32, length: 4096}
