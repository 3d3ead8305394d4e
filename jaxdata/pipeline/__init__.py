"""From a plan to batches: reading, prefetching, and the iterator's state."""
