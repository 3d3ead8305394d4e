"""The index, which holds the numbers about every example from which a run is planned."""
