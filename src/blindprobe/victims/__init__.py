"""Local models and remote services behind the `Victim` interface. Each imports its libraries on first use."""
