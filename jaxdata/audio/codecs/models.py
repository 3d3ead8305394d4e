"""The built-in codecs besides Mimi. Each prepares a clip as its owner's processor does, and calls its `encode`."""

import functools
import math
import pickle
from typing import Any

from jaxdata.audio.codecs.pretrained import PretrainedCodec, Shape
from jaxdata.errors import ConfigError, require


class Encodec(PretrainedCodec):
    model_type = "encodec"
    default_codebooks = 8
    latent_layer = "encoder"

    def shape(self) -> Shape:
        config = self.config
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise ConfigError(
                f"codec: {self.checkpoint.name} is stereo, or has a scale for each chunk, which codes cannot hold. "
                "Use a mono EnCodec, such as facebook/encodec_24khz."
            )
        codebooks = range(1, config.num_quantizers + 1)
        return Shape(config.sampling_rate, config.hop_length, codebooks, config.codebook_size, config.hidden_size)

    def encode_tensor(self, audio: Any) -> Any:
        return self.model.encode(audio, bandwidth=self.config.target_bandwidths[-1]).audio_codes[0]

    def decode_tensor(self, codes: Any) -> Any:
        return self.model.decode(codes[None], audio_scales=[None]).audio_values


class Dac(PretrainedCodec):
    model_type = "dac"
    latent_layer = "encoder"

    def shape(self) -> Shape:
        config = self.config
        hop, codebooks = math.prod(config.downsampling_ratios), range(1, config.n_codebooks + 1)
        return Shape(config.sampling_rate, hop, codebooks, config.codebook_size, config.hidden_size)

    def encode_tensor(self, audio: Any) -> Any:
        return self.model.encode(self.whole_frames(audio), n_quantizers=self.info.codebooks).audio_codes

    def decode_tensor(self, codes: Any) -> Any:
        return self.model.decode(audio_codes=codes).audio_values


class Higgs(PretrainedCodec):
    model_type = "higgs_audio_v2_tokenizer"
    needs_torchaudio = True

    def shape(self) -> Shape:
        config = self.config
        return Shape(config.sample_rate, config.hop_length, range(1, config.num_quantizers + 1), config.codebook_size)

    def encode_tensor(self, audio: Any) -> Any:
        return self.model.encode(self.whole_frames(audio)).audio_codes

    def decode_tensor(self, codes: Any) -> Any:
        return self.model.decode(codes).audio_values


class XCodec2(PretrainedCodec):
    model_type = "xcodec2"
    extractor_class = "Xcodec2FeatureExtractor"
    needs_torchaudio = True

    def shape(self) -> Shape:
        return self._shape_at(self.config.sampling_rate)

    def encode_tensor(self, audio: Any) -> Any:
        inputs = self._extractor(audio.reshape(-1).cpu(), sampling_rate=self.info.sample_rate, return_tensors="pt")
        return self.model.encode(**inputs.to(self.device)).audio_codes

    def decode_tensor(self, codes: Any) -> Any:
        return self.model.decode(audio_codes=codes).audio_values

    def _shape_at(self, sample_rate: int) -> Shape:
        hop = math.prod(self.config.downsampling_ratios)
        return Shape(
            sample_rate,
            hop,
            codebooks=range(1, 2),
            codebook_size=math.prod(self.config.quantization_levels),
            max_seconds=self.config.max_position_embeddings * hop / sample_rate,
            min_seconds=2 * hop / sample_rate,  # the features are normalised by their variance over time
        )

    @functools.cached_property
    def _extractor(self) -> Any:
        extractor = getattr(require("transformers", "codecs"), self.extractor_class)
        return extractor(sampling_rate=self.info.sample_rate, hop_length=self.hop)


class NeuCodec(XCodec2):
    model_type = "neucodec"
    extractor_class = "NeuCodecFeatureExtractor"

    def shape(self) -> Shape:
        return self._shape_at(self.config.input_sampling_rate)._replace(decoded_rate=self.config.output_sampling_rate)


class Snac(PretrainedCodec):
    """SNAC's levels have 1, 2, 4 ... codes for each frame of the coarsest. They are stored as one row per frame."""

    model_type = "snac"

    def shape(self) -> Shape:
        config = self.checkpoint.config
        hop, width = math.prod(config["encoder_rates"]) * config["vq_strides"][0], len(self._columns)
        return Shape(config["sampling_rate"], hop, range(width, width + 1), config["codebook_size"])

    def encode_tensor(self, audio: Any) -> Any:
        levels = [level.reshape(-1, count) for level, count in zip(self.model.encode(audio), self._counts, strict=True)]
        return self.torch.stack([levels[level][:, place] for level, place in self._columns])[None]

    def decode_tensor(self, codes: Any) -> Any:
        # Attention takes whole windows, and generated codes may end anywhere.
        frames, stride = codes.shape[2], self.checkpoint.config["vq_strides"][0]
        multiple = math.lcm(stride, self.model.attn_window_size or 1) // stride
        codes = codes[0, :, self.torch.arange(frames + -frames % multiple).clamp(max=frames - 1)]
        levels = [
            codes[[self._columns.index((level, place)) for place in range(count)]].T.reshape(1, -1)
            for level, count in enumerate(self._counts)
        ]
        return self.model.decode(levels)[..., : frames * self.hop]

    def load_model(self) -> Any:
        model = require("snac", "codecs").SNAC(**self.checkpoint.config)
        try:
            # With `weights_only`, torch builds tensors and refuses anything else that the file names.
            model.load_state_dict(self.torch.load(self.checkpoint.weights[0], "cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise ConfigError(f"codec: {self.checkpoint.name} does not hold SNAC's weights: {error!s:.200}") from None
        return model

    @functools.cached_property
    def _counts(self) -> list[int]:
        """Each level's codes in a frame."""
        strides = self.checkpoint.config["vq_strides"]
        return [strides[0] // stride for stride in strides]

    @functools.cached_property
    def _columns(self) -> list[tuple[int, int]]:
        """The level of each column, and its place in the frame: in order of time, and coarse before fine."""
        columns = [(level, place) for level, count in enumerate(self._counts) for place in range(count)]
        return sorted(columns, key=lambda column: (column[1] / self._counts[column[0]], column[0]))
