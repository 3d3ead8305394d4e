"""The plan decides which example sits where, in which row of which step. It reads the index, and never a record.

It knows one phase of a run: one config, and one version of the data. `jaxdata.history` joins phases into a run.
"""
