"""The devices that have sparse kernels, and the autotuner that chooses sparse or dense."""
