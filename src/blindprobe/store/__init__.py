"""The run directory: its database schema, migrations, metadata and image files. All SQL is in this package."""
