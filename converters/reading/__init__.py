"""What every reader builds on: the protocol, batches of rows, and source files."""
