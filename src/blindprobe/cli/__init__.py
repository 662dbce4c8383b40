"""The command-line interface. Each command imports its dependencies lazily, so that --help starts quickly."""
