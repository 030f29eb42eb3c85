"""Runs a model on calibration data, and collects statistics of its layers."""
