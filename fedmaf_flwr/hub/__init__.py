"""The coordinator's program: its directory, its gateway, and the jobs that it runs."""
