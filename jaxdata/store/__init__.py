"""The dataset format: a manifest, an index, and records in one of two back ends."""
