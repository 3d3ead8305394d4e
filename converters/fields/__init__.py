"""Turns the columns of a source into the fields of a dataset. Each kind has a spec, which `kinds.py` lists."""
