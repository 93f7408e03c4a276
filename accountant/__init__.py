"""Calibration, their calibration and the ledger. The only place that draws noise."""
