"""Policies, which change masks during training. `asp` exports RigL, SET, GMP and SRSTE."""
