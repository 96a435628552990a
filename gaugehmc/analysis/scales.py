"""The flow scales t₀ and w₀, from t²E(t) on each configuration."""

from __future__ import annotations

import numpy as np

from manifolds.tracing import Array

SCALES = ("t0", "w0")


def scale_series(name: str, times: Array, t2_energy: Array, reference: float) -> Array | None:
    """A number for each configuration, whose mean is the scale. None if the flow is too short.

    t₀ is where t²⟨E⟩ first reaches the reference, and w₀² is where t d/dt t²⟨E⟩ does. Each number
    adds that configuration's first-order effect on the crossing, so the series also has the
    scale's error and autocorrelation.
    """
    from scipy.interpolate import CubicSpline

    if not t2_energy.size or not np.isfinite(t2_energy).all():
        return None
    curves = t2_energy if name == "t0" else times * CubicSpline(times, t2_energy, axis=-1)(times, 1)
    mean = CubicSpline(times, curves.mean(axis=(0, 1)))
    crossings = mean.solve(reference, extrapolate=False)
    if not len(crossings):
        return None
    t = crossings[0]
    shifts = (reference - CubicSpline(times, curves, axis=-1)(t)) / mean(t, 1)
    return t + shifts if name == "t0" else np.sqrt(t) + shifts / (2 * np.sqrt(t))
