# A layout from scratch: text, then the codes as tokens of the same vocabulary. docs/layouts.md explains each part.
sources: [{path: ../data/speech}]
layout:
  parts:
    - tokens: [128001]            # start of text
    - text: text
    - tokens: [128002]            # start of speech
    - codes: codes
      pattern: interleaved        # token = offset + codebook size * k + code
      offset: 128010
    - tokens: [128003]            # end of speech
  labels: shifted
  loss: audio
  pad: 128000
batch: {mode: pack, rows: 32, length: 4096}
