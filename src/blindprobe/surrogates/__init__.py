"""Surrogate models for transfer attacks. torch is imported only when one is loaded."""
