"""The batch modes: each says how examples become rows, and rows become batches."""

from jaxdata.plan.modes.bucket import BucketMode
from jaxdata.plan.modes.mode import Mode, RowLimits
from jaxdata.plan.modes.pack import PackMode
from jaxdata.plan.modes.pad import PadMode
from jaxdata.plan.modes.stream import StreamMode

__all__ = ["MODES", "Mode", "RowLimits"]

MODES: dict[str, type[Mode]] = {"pack": PackMode, "pad": PadMode, "bucket": BucketMode, "stream": StreamMode}
