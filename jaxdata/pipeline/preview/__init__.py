"""What a run will get or has got, as plain dicts. This is the pipeline's public interface for the views."""

from jaxdata.pipeline.preview.forecast import plan
from jaxdata.pipeline.preview.outline import opened, step
from jaxdata.pipeline.preview.phases import history, sightings
from jaxdata.pipeline.preview.row import examples_of_row

__all__ = ["examples_of_row", "history", "opened", "plan", "sightings", "step"]
