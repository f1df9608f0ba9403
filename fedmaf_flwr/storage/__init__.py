"""Atomic files, versioned formats, and ownership of output directories."""
