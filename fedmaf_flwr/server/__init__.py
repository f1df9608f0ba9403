"""The round loop, with its transport interface, reply validation and checkpoints."""
