"""Differential privacy: the accountant, the Gaussian mechanism and each site's ledger."""
