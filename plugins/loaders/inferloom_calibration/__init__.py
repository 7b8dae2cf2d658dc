"""A library that quantizes a model by what it does on a text. It registers nothing."""

from inferloom_calibration._calibrate import Calibrated, Calibration, calibrated

__all__ = ["Calibrated", "Calibration", "calibrated"]
