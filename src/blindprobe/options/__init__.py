"""Option definitions, shared by the command line, TOML files and Python. This package does not import NumPy."""
