"""Chooses masks for a model, with or without calibration data, and applies them."""
