"""The masks that asp keeps on a model, and transactions that change a model or roll back.

Start with model_state.py, which stores masks and finds them, and mask.py, which defines one.
versions.py and aliases.py detect writes to a weight. replicas.py and adapter_guards.py keep masks
intact under DistributedDataParallel and PEFT.
"""
