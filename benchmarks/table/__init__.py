"""Support modules for cells.py."""
