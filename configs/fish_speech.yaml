# Fish-Speech has the first code of each frame as a token, beside all the frame's codes.
# Convert with the model's tokenizer, and give the text field `template: "<|speaker:user|> {text}"`.
# The model takes [rows, 1 + codebooks, length], so pass it `inputs.swapaxes(1, 2)`, and the labels likewise.
sources: [{path: ../data/speech}]
layout:
  parts:
    - string: Speak out the provided text.
    - text: text
    - tokens: <|im_end|>
    - string: <|speaker:assistant|> <|voice|>
    - stack:
        - {codes: codes, first_codebooks: 1, offset: "<|semantic:0|>"}
        - {codes: codes, pattern: parallel}
    - {tokens: <|im_end|>, write: {codes: 0}}
  arrays: {inputs: tokens+codes, labels: token_labels+code_labels, attention_masks: padding_mask}
  labels: shifted
  loss: audio
  pad: <|end_of_text|>
batch: {mode: pad, rows: 16, length: 2048}
