"""Readers of plain shards: tar, parquet, JSON lines, text and Python iterables."""
