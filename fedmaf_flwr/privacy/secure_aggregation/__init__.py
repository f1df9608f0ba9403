"""Secure aggregation by Bonawitz et al. (CCS 2017), in its variant for an active adversary.

docs/secure-aggregation.md maps each step to the paper and lists the departures.
"""
