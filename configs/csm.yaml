# A position per frame. Later turns are the fields text_2 and codes_2, text_3 and codes_3, and so on.
sources: [{path: ../data/speech}]
layout: {name: csm}
batch: {mode: pack, rows: 32, length: 2048}
