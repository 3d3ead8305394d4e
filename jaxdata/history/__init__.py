"""A run over time: its saved states, its phases, and the changes and stages that lead from one phase to the next.

The plan knows a single phase. This package gives it that phase's config, sources and streams.
"""
