"""From fold scores to a verdict.

Scores are first put on a scale of skill, where the trivial baseline is 0 and no mistakes is 1,
so that one set of thresholds serves every scorer.
"""

import numpy as np

from fastml._typing import Array

HEADROOM = 0.01, 0.06  # a reference's lead that matters: half the model's error, within these
WIDE_GAP = 0.3  # training over validation skill: overfitting even if no reference does better
TRAINING_SHARE = 0.25  # of the reference's lead that must show on the training rows to be bias
WORST_SKILL = -1.0
NO_SIGNAL = 0.05
TOO_NOISY = 0.08  # standard error above which "no fault found" says little


def judge(train: Array, validation: Array, reference: Array) -> tuple[str, str]:
    """The verdict and its reason, from each fold's skill."""
    # One fold's wild miss would otherwise swell the standard error and hide the others.
    train, validation = np.maximum(train, WORST_SKILL), np.maximum(validation, WORST_SKILL)
    lead, gap = reference - validation, train - validation
    margin = np.clip((1 - validation.mean()) / 2, *HEADROOM)
    if _clearly_above(lead, margin):
        if (reference - train).mean() > TRAINING_SHARE * lead.mean():
            return "underfitting", (
                "Even on its own training rows, the model scores below what a reference model "
                "reaches on unseen rows."
            )
        return "overfitting", (
            "The model fits its training rows well, but a reference does better on unseen rows."
        )
    if _clearly_above(gap, WIDE_GAP):
        return (
            "overfitting",
            "The model scores far better on its training rows than on unseen rows.",
        )
    if lead.mean() > margin or gap.mean() > WIDE_GAP or _standard_error(validation) > TOO_NOISY:
        return "inconclusive", "The scores vary too much between folds to tell."
    if not _clearly_above(np.maximum(validation, reference), NO_SIGNAL):
        return "inconclusive", (
            "No model beats the trivial baseline, so these features may say nothing about y."
        )
    return "good fit", (
        "Training and validation scores agree, and no reference model does much better. "
        "The remaining error looks like noise."
    )


def _clearly_above(values: Array, threshold: float) -> bool:
    return bool(values.mean() > max(threshold, threshold / 2 + 1.5 * _standard_error(values)))


def _standard_error(values: Array) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0
