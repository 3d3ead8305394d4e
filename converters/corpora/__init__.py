"""Corpora with a layout of their own. Their folders hold tars and JSON, so they are tried before plain shards."""

from converters.corpora.codec_cache import CodecCache
from converters.corpora.huggingface import HuggingFace
from converters.corpora.indexed_manifest import IndexedManifest
from converters.corpora.kani import Kani
from converters.corpora.latent_dir import LatentDir
from converters.corpora.shar import Shar
from converters.corpora.token_shards import TokenShards

READERS = (Kani, HuggingFace, IndexedManifest, TokenShards, CodecCache, LatentDir, Shar)
