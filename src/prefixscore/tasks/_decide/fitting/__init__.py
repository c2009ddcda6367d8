"""Fitting a candidate-set head over a frozen backbone."""
