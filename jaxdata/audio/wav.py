"""Writing a waveform as a WAV file."""

import io

import numpy as np

from jaxdata.errors import require


def wav_bytes(samples: np.ndarray, sample_rate: int, *, as_float: bool = False) -> bytes:
    """Encodes float32 `[samples]` or `[samples, channels]`. The default is 16 bits, which every player reads."""
    av, file = require("av", "audio"), io.BytesIO()
    layout = f"{samples.shape[1] if samples.ndim == 2 else 1}c"
    if as_float:
        codec, sample_format, values = "pcm_f32le", "flt", samples.astype(np.float32)
    else:
        codec, sample_format, values = "pcm_s16le", "s16", np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)
    with av.open(file, "w", format="wav", container_options={"fflags": "bitexact"}) as container:
        stream = container.add_stream(codec, rate=sample_rate, layout=layout)
        container.start_encoding()
        if len(values):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(values).reshape(1, -1), sample_format, layout)
            frame.sample_rate = sample_rate
            container.mux(stream.encode(frame))
    return file.getvalue()
