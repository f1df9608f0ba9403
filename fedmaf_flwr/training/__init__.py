"""Local training at one site, with or without DP-SGD, and inference."""
