"""Synthetic head CT in Hounsfield units, with five haemorrhage subtypes and their masks."""

from fedmaf_flwr.phantom.population import Subject, sample_subjects
from fedmaf_flwr.phantom.rendering import Head, render_head

__all__ = ["Head", "Subject", "render_head", "sample_subjects"]
