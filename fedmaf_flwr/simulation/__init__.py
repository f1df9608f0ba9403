"""Simulated sites from the data on one machine, and the launch of Flower and Ray for them."""
