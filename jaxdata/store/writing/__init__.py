"""Writes shards, builds their index, and publishes them as a snapshot."""
