"""The network, its loss, its initial weights, and its flat and saved forms."""
