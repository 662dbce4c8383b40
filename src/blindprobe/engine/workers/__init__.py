"""Run trials in local worker processes or on a Ray cluster.

The main process keeps the run directory, the query cap and the rate limit.
"""
