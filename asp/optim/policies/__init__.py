"""Rules that move masks during training. Private but for the classes that `asp` hands out."""
