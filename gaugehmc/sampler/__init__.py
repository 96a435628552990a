"""Integrators, HMC and warm-up. Knows no lattice and no particular manifold."""
