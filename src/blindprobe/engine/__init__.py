"""The engine runs attacks against a victim. It enforces the budget, verifies examples and journals responses."""
