"""The pipeline config. Everything in it decides the batches, so nothing about hosts or threads belongs here."""

from jaxdata.plan.config.batch import MAX_LENGTH
from jaxdata.plan.config.choices import Context, Crop, Reference
from jaxdata.plan.config.run import PipelineConfig, Shuffle
from jaxdata.plan.config.source import SharedKeys, SourceConfig

__all__ = ["MAX_LENGTH", "Context", "Crop", "PipelineConfig", "Reference", "SharedKeys", "Shuffle", "SourceConfig"]
