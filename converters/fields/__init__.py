"""Turning source columns into the fields of a dataset."""
