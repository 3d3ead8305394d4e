# Qwen3-TTS adds the embeddings of a text channel, a codec channel and the frame's other 15 codebooks.
# `text` is the transcript alone, and `codes` has the 16 codebooks of the model's own 12.5 Hz tokenizer.
# The ids are the defaults of the model's config class. Compare them with your checkpoint's config.json.
sources: [{path: ../data/speech}]
layout:
  channels:
    codec: {}
    text_embedding_mask: {dtype: bool}
    codec_embedding_mask: {dtype: bool}
  parts:
    - write: {text_embedding_mask: true, codec_embedding_mask: true}
      section:
        # <|im_start|>assistant\n
        - {tokens: [151644, 77091, 198], ordinary: true, write: {codec_embedding_mask: false}}
        - {tokens: [tts_pad, tts_pad, tts_pad], write: {codec: [nothink, think_bos, think_eos]}}
        # The model puts the speaker's embedding here.
        - {tokens: tts_pad, write: {codec_embedding_mask: false}}
        - section: [{tokens: tts_bos}, {text: text}, {tokens: tts_eos}]
          write: {codec: codec_pad}
        - {tokens: tts_pad, write: {codec: codec_bos}}
        - stack:
            - {codes: codes, first_codebooks: 1, into: codec}
            - {codes: codes, codebooks: 16, pattern: parallel}
          write: {tokens: tts_pad}
        - {tokens: tts_pad, write: {codec: codec_eos}}
  arrays:
    input_ids: tokens+codec
    codec_ids: codes
    codec_0_labels: codec_labels
    codec_mask: audio_mask
    text_embedding_mask: text_embedding_mask
    codec_embedding_mask: codec_embedding_mask
    attention_mask: attention_mask
  loss: audio
  specials:
    {tts_pad: 151671, tts_bos: 151672, tts_eos: 151673, codec_pad: 4196, codec_bos: 4197, codec_eos: 4198,
     nothink: 4203, think_bos: 4204, think_eos: 4205}
batch: {mode: pad, rows: 16, length: 2048}
