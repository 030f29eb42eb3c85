"""The sparse kernels as torch ops, their packed weights, and the choice among them. Private."""
