"""Open a policy up: record it, perturb it, find its fixed points and compare it with recorded neurons."""
