"""Field theories on periodic lattices."""
