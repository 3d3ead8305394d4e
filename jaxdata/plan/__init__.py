"""The plan: which example sits where, in which row of which step. It reads the index, and never a record."""

PLAN_VERSION = 1
"""Any change to what a config and a dataset plan needs a new version, with the old one kept for old states."""
