"""Victims behind HTTP: adapters for generic endpoints, model servers and cloud APIs, sharing one HTTP client."""
