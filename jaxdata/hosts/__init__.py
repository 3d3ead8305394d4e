"""The hosts of a training job: which rows each takes, what they must agree on, and how batches reach devices."""
