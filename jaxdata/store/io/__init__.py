"""Reads and writes files, in a local folder or at a URL."""
