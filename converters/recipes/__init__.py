"""From a config and a sample to the recipe that turns rows into examples."""
