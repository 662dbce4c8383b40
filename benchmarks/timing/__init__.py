"""Support modules for speed.py."""
