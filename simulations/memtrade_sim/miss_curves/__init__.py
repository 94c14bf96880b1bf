"""Miss-ratio curves, which say what more memory is worth to a simulated consumer."""

from memtrade_sim.miss_curves.curves import MissCurve, MissCurves, generated_miss_curves
from memtrade_sim.miss_curves.reading import read_miss_curves

__all__ = ["MissCurve", "MissCurves", "generated_miss_curves", "read_miss_curves"]
