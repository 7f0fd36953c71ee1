"""How far a run can be trusted: scores, estimates from samples, and checks without labels."""
