"""Centralized training, the baseline that federation is measured against."""

from typing import ClassVar

from strategies.fedavg import FedAvg


class Centralized(FedAvg):
    """The same trainer at one site, which holds every patient."""

    pools_sites: ClassVar[bool] = True
