"""Keeps pruned entries at zero during training, and lets a policy such as RigL change the masks.

`decorate` attaches three objects to an optimizer. `Stepper` wraps the optimizer's `step`.
`MaskApplier` checks the weights before a step and masks them after it, and owns a `MaskUpdater`,
which runs the policy. `SavedState` puts the masks into the optimizer's `state_dict`.
"""
