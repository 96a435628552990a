"""Estimates and their errors, from correlated draws."""
