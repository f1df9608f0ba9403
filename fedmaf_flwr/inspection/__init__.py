"""`fedmaf check`: what a data directory holds, what is excluded, and what looks wrong."""
