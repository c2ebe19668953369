"""The thresholds that the detectors of blow-ups share."""

# Losses are smoothed over blocks of this many updates.
BLOCK = 10

# Factors over an earlier loss, gradient or step.
RISEN = 1.5
CLIMBED = 3.0
FAR_RISEN = 10.0
EXPLOSION = 100.0

# The change that one step makes, as a share of the weights' size.
USUAL_STEP = 0.01
DAMAGING_STEP = 0.03
HUGE_STEP = 0.1

# A loss that stays up, as a share of the baseline. The higher share is for a model
# that shows no other damage: some tasks, such as text, cannot get far below it.
KEPT_UP = 0.25
KEPT_FAR_UP = 0.85
