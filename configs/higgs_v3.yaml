# Delayed codebooks after a reference voice. Paths start at this file.
sources: [{path: ../data/speech}]
layout:
  name: higgs_v3
  # With a tokenizer that lacks the markers, give their ids:
  # specials: {tts: 50257, ref_text: 50258, ref_audio: 50259, text: 50260, audio: 50261}
reference: same_group        # for a codec cache: {field: ref_id}
dropout: {reference: 0.1}
batch: {mode: pack, rows: 32, length: 4096}
seed: 0
epochs: 1
