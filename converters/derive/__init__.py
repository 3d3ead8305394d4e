"""A dataset as the source of another. What the config does not name is kept, and no audio is encoded again.

The dataset that is read is called the parent. A task is one of its shards.
"""
