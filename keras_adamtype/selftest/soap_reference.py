"""SOAP in float64 NumPy, sharing no code with the optimizer."""

from typing import Any

import numpy as np

from keras_adamtype.selftest.reference import Reference

# The arguments with which SOAP is checked. None of them is a default.
SOAP_SETTINGS: dict[str, Any] = {
    "beta_1": 0.8,
    "beta_2": 0.9,
    "epsilon": 1e-3,
    "precondition_frequency": 4,
}
_SHIFT = 1e-6


class _Side:
    """One side of a matrix: the covariance of its gradients, and its basis."""

    def __init__(self, length: int, is_rotated: bool) -> None:
        self.is_rotated = is_rotated
        self.covariance = np.zeros((length, length))
        self.basis = np.eye(length)

    def renew(self) -> np.ndarray:
        """Take one step of orthogonal iteration. Return Q_newᵀ·Q_old."""
        old = self.basis
        if self.is_rotated:
            scaled = self.covariance / (self.covariance.diagonal().max() or 1)
            shifted = scaled + _SHIFT * np.eye(len(old))
            eigenvalues = np.diagonal(old.T @ shifted @ old)
            order = np.argsort(-eigenvalues, kind="stable")
            self.basis = np.linalg.qr(shifted @ old[:, order]).Q
        return np.asarray(self.basis.T @ old)


class SoapReference:
    """SOAP on a flat vector of weights, which holds some matrices end to end.

    Args:
        x: The initial weights.
        matrices: For each variable its rows and columns, and whether each of those two
            sides is rotated.
        learning_rate: A number or a schedule.
        precondition_frequency: The updates between two renewals.
        weight_decay: Its strength.
        **options: Adam's other arguments, as for `Reference`.
    """

    def __init__(
        self,
        x: Any,
        matrices: list[tuple[int, int, bool, bool]],
        learning_rate: float,
        precondition_frequency: int,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        self.x = np.array(x, "float64")
        self._sides = [
            (_Side(m, left), _Side(n, right)) for m, n, left, right in matrices
        ]
        self._frequency = precondition_frequency
        self._shrink = learning_rate * weight_decay
        self._adam = Reference(
            "Adam", self.x, learning_rate, bias_correction=True, **options
        )
        self.terms = self._adam.terms

    def step(self, g: Any) -> None:
        """Update the weights by the gradient `g`, and add to the terms."""
        adam, beta_2 = self._adam, self._adam.options["beta_2"]
        bases = [(left.basis, right.basis) for left, right in self._sides]
        adam.x = np.zeros_like(self.x)
        adam.step(self._multiplied(g, [(left.T, right.T) for left, right in bases]))
        self.x = (1 - self._shrink) * self.x + self._multiplied(adam.x, bases)

        for matrix, (left, right) in zip(self._matrices(g), self._sides, strict=True):
            for side, rows in (left, matrix), (right, matrix.T):
                side.covariance = (
                    beta_2 * side.covariance + (1 - beta_2) * rows @ rows.T
                )
        t = len(adam.gradients)
        if t in (2, 5) or t % self._frequency == 0:
            self._renew()

    def _renew(self) -> None:
        adam, epsilon = self._adam, self._adam.options["epsilon"]
        turns = [(left.renew(), right.renew()) for left, right in self._sides]
        rate = adam.e * (np.sqrt(adam.v) + epsilon)
        adam.m = self._multiplied(adam.m, turns)
        adam.v = self._multiplied(adam.v, [(a**2, b**2) for a, b in turns])
        # The oscillation is measured within one basis.
        adam.e = rate / (np.sqrt(adam.v) + epsilon)

    def _matrices(self, flat: Any) -> list[np.ndarray]:
        shapes = [(len(left.basis), len(right.basis)) for left, right in self._sides]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        pieces = np.split(np.asarray(flat, "float64"), ends[:-1])
        return [x.reshape(shape) for x, shape in zip(pieces, shapes, strict=True)]

    def _multiplied(self, flat: Any, factors: list[Any]) -> np.ndarray:
        """Return A·X·Bᵀ for each matrix X and its pair (A, B), end to end."""
        pairs = zip(self._matrices(flat), factors, strict=True)
        return np.concatenate([(a @ x @ b.T).ravel() for x, (a, b) in pairs])
