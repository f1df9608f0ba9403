"""The interface that a federated method is written against."""
