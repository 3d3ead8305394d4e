"""Reads a snapshot's records by position, and checks each against its digest."""
