"""The preflight: all probing and validation before the first attack query. It rejects audits that cannot work."""
