"""Scores predictions of some targets, and fits a linear probe to predict them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_adamtype.diagnosis.facts.probes import Ignored, Score

_FOLDS = 4
# Ridge penalties for each sample, on standardized features. The best one is used.
_PENALTIES = 1e-3, 1e-2, 0.1, 1.0, 10.0
_CLIP_AT = 5.0  # standard deviations
# A class with fewer samples may go unpredicted by chance.
_FEWEST_OF_A_CLASS = 10


@dataclass(frozen=True)
class ProbeTargets:
    """A table of targets. A row of the data gives one, or several for a sequence.

    Attributes:
        values: One line for each sample: numbers, or else one-hot over the `classes`.
        weights: The weight of each sample, which is 0 if it is masked.
        groups: Equal for samples of equal inputs, which are never split over folds.
        classes: The class that each column stands for, or None for numbers.
        others: For sequences and masks, another row's `values` at the same positions.
    """

    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    classes: np.ndarray | None
    others: np.ndarray | None = None

    @cached_property
    def shares(self) -> np.ndarray:
        """The weights, scaled to sum to 1. `shares @ x` is a weighted mean."""
        return np.asarray(self.weights / self.weights.sum())

    @cached_property
    def centred(self) -> np.ndarray:
        """The `values` minus their weighted mean."""
        return np.asarray(self.values - self.shares @ self.values)

    @cached_property
    def variance(self) -> float:
        """The weighted variance of the `values`, summed over the columns."""
        return float(self.shares @ np.square(self.centred).sum(1))

    def score(self, predictions: np.ndarray, chosen: np.ndarray | None = None) -> Score:
        """Return how well predictions in the shape of `values` match them.

        `chosen` is the class predicted for each sample, which may be one that has no
        column. By default it is the class of the largest prediction.
        """
        predictions = np.nan_to_num(predictions.astype("float64"), posinf=0, neginf=0)
        error = self._squared_error(predictions, self.values)
        explained = 1 - error / self.variance
        if self.others is not None:
            # What the position alone tells, such as an empty border, is no signal.
            between_rows = self._squared_error(self.values, self.others)
            error_on_others = self._squared_error(predictions, self.others)
            explained = min(explained, (error_on_others - error) / between_rows)
        score = Score(explained if explained > 0 else 0.0, self._z_score(predictions))
        if self.classes is None:
            return score
        if chosen is None:
            chosen = self.classes[predictions.argmax(1)]
        one_hot = self.classes == chosen[:, None]
        accuracy = float(self.shares @ (one_hot * self.values).sum(1))
        chance = float((self.shares @ self.values).max())
        if self.others is not None:
            chance = max(chance, float(self.shares @ (one_hot * self.others).sum(1)))
        return dataclasses.replace(score, right=accuracy, chance=min(chance, 1 - 1e-9))

    def probe(self, features: np.ndarray, floor: float = 0.0) -> Score:
        """Score a ridge regression from `features` to the targets, cross-validated.

        A feature's variation under `floor` times its mean counts as none.
        """
        x = self._standardize(features, floor)
        weighted = x * self.shares[:, None]
        folds = [self.groups % _FOLDS == fold for fold in range(_FOLDS)]
        # The two sides of the normal equations, XᵀX and Xᵀy, for each fold.
        xtx = [weighted[fold].T @ x[fold] for fold in folds]
        xty = [weighted[fold].T @ self.centred[fold] for fold in folds]
        by_penalty = np.zeros((len(_PENALTIES), *self.values.shape))
        for fold, own_xtx, own_xty in zip(folds, xtx, xty, strict=True):
            # Fit on the other folds. In the eigenbasis, a penalty costs one division.
            eigenvalues, basis = np.linalg.eigh(sum(xtx) - own_xtx)
            held_out = x[fold] @ basis
            moments = basis.T @ (sum(xty) - own_xty)
            for predictions, penalty in zip(by_penalty, _PENALTIES, strict=True):
                coefficients = moments / (eigenvalues[:, None] + penalty)
                predictions[fold] = held_out @ coefficients
        errors = np.square(by_penalty - self.centred).sum(2) @ self.shares
        return self.score(by_penalty[errors.argmin()] + self.shares @ self.values)

    def ignored_classes(
        self, predictions: np.ndarray, chosen: np.ndarray
    ) -> Ignored | None:
        """Describe the classes that occur often enough but are never `chosen`."""
        assert self.classes is not None
        is_counted = self.weights > 0
        is_common = self.values[is_counted].sum(0) >= _FEWEST_OF_A_CLASS
        is_ignored = is_common & ~np.isin(self.classes, chosen[is_counted])
        if not is_ignored.any():
            return None
        share = float(self.values[is_counted][:, is_ignored].sum(1).mean())
        certainty = self._z_score(np.where(is_ignored, predictions, 0))
        classes = sorted(self.classes[is_ignored].tolist())
        return Ignored(classes, share, len(self.classes), certainty)

    def _standardize(self, features: np.ndarray, floor: float) -> np.ndarray:
        """Centre, scale and clip each feature. `floor` is described in `probe`."""
        x = np.nan_to_num(features.astype("float64"), posinf=0, neginf=0)
        mean = self.shares @ x
        x -= mean
        x /= np.sqrt(self.shares @ x**2 + (floor * mean) ** 2) + 1e-30
        # A unit that is seldom on would throw the predictions for new rows far off.
        x = x.clip(-_CLIP_AT, _CLIP_AT)
        x -= self.shares @ x
        return np.asarray(x)

    def _squared_error(self, predictions: np.ndarray, values: np.ndarray) -> float:
        """Return the weighted mean squared error, kept above 0 so that it divides."""
        return float(self.shares @ np.square(predictions - values).sum(1)) + 1e-30

    def _z_score(self, predictions: np.ndarray) -> float:
        """Return the predictions' covariance with the targets, in standard errors."""
        targets = self.centred if self.others is None else self.values - self.others
        products = ((predictions - self.shares @ predictions) * targets).sum(1)
        by_group = np.bincount(self.groups, self.shares * products)
        standard_error = np.sqrt(np.square(by_group).sum())
        return float(by_group.sum() / standard_error) if standard_error > 0 else 0.0
