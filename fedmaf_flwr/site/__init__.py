"""A hospital's program: its directory, its policy, its data, and its connection to a hub."""
