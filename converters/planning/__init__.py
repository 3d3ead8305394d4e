"""Working out what a job has to do, from its config and from the dataset that its output already holds."""
