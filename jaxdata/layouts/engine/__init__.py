"""Binds a layout to a dataset, and writes its examples into the arrays of a batch."""
