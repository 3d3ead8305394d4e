"""Running a conversion: its output folder, its units of work, and the workers that do them."""
