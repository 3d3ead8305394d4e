"""Corpora with a layout of their own."""
