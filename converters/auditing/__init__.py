"""Looking at the examples of a dataset for duplicates, leaks, bad audio and transcripts that do not fit."""
