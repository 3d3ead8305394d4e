# One codebook of 65,536 after a text prompt. `chat: [BEFORE, BETWEEN, AFTER]` adds a chat template's text.
sources: [{path: ../data/xcodec2}]
layout: {name: llasa}
batch: {mode: pack, rows: 32, length: 2048}
