"""What the files of a dataset hold: the manifest, column groups, records, and the two back ends."""
