"""Gauge theory: actions made of loops, the flow, observables and the heat bath."""
