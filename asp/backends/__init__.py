"""The devices that have sparse kernels, and the choice between those and dense ones. Private."""
