"""The threat model: the attacker's access, goal, perturbation constraint and query budget."""
