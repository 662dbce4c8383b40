"""Attacks from the literature, one per module."""
