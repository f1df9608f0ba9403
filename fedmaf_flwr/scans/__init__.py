"""Scan and cohort types, CT windows and geometry. Nothing here reads a file."""
