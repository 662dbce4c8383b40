"""The statistics of stored runs: metrics, confidence intervals, paired comparisons and gates."""
