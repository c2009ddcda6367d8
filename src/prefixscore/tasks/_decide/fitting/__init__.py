"""Fitting a head over a frozen model."""
