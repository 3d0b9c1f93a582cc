"""Says why a model is slow. `of_*` measure into the records of `records`, `findings` judges, and `report` shows."""

from unstall.doctor.diagnosis import diagnose

__all__ = ["diagnose"]
