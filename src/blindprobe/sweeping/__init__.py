"""Sweeps: audits of the same images under several threat models and defenses, with one table and a shared cap."""
