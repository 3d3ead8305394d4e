# A MOSS corpus: manifest.json, records.jsonl and offsets.npy.
source: ../../data/moss-corpus
output: ../../data/moss
tokenizer: ../../models/moss  # your model's: a folder or a hub name
split: {val: 0.01}
# The two templates are the defaults. Edit both alike: the second is the first from "- Instruction:" on.
fields:
  text:
    template: "user\n<user_inst>\n- Reference(s):\nNone\n- Instruction:\n{conditioned_prompt}\n\
      - Tokens:\n{moss_frames}\n- Quality:\nNone\n- Sound Event:\nNone\n- Ambient Sound:\nNone\n\
      - Language:\n{lang}\n- Text:\n{text}\n</user_inst>"
    defaults: {conditioned_prompt: None, lang: None}
  text_after_reference:
    template: "\n- Instruction:\n{conditioned_prompt}\n\
      - Tokens:\n{moss_frames}\n- Quality:\nNone\n- Sound Event:\nNone\n- Ambient Sound:\nNone\n\
      - Language:\n{lang}\n- Text:\n{text}\n</user_inst>"
    defaults: {conditioned_prompt: None, lang: None}
