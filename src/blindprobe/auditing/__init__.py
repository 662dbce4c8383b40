"""An audit from start to end: validate the options, probe the victim, attack each image and write the results."""
