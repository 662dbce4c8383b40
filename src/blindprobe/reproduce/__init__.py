"""Reproduce the tables and figures of Ilyas et al. (2018) and Li et al. (2020): one audit per method and victim."""
