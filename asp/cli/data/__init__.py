"""The data that `--calibration` and `--eval` name, read only as far as it is needed."""
