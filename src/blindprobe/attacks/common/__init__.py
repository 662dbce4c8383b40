"""Building blocks that several attacks share: search spaces, gradient estimation and boundary search."""
