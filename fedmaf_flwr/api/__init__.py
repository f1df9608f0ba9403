"""What scripts and notebooks call. `fedmaf_flwr` exports it all."""
