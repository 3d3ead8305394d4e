"""A run over time: its saved states, its phases, and the changes that lead from one phase to the next."""
