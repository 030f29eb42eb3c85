"""Keeps pruned entries at zero during training, and lets a policy change the masks.

`decorate` attaches three objects to an optimizer. `Stepper` wraps its `step`. `MaskApplier` checks
the weights before a step and masks them after it, and its `MaskUpdater` runs the policy.
`SavedState` puts the masks into the optimizer's `state_dict`.
"""
