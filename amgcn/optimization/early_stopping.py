"""Early stopping on a validation score."""

import math
from dataclasses import dataclass


@dataclass
class EarlyStopping:
    """Track the best validation score, and signal when it has stopped improving.

    Parameters
    ----------
    patience : int, default=0
        Number of consecutive validations without improvement after which training stops.
        0 never stops.
    prefer_later : bool, default=False
        Whether an epoch that ties with the best score replaces it. A tie is never an improvement.
    best_score : float, default=-inf
        Highest score so far.
    stall_count : int, default=0
        Number of validations since the last improvement.
    """

    patience: int = 0
    prefer_later: bool = False
    best_score: float = -math.inf
    stall_count: int = 0

    @property
    def should_stop(self) -> bool:
        """Whether `patience` validations have passed without improvement."""
        return 0 < self.patience <= self.stall_count

    def record_score(self, score: float) -> bool:
        """Record a validation `score` (higher is better); return whether its epoch is the best."""
        if score > self.best_score:
            self.best_score = score
            self.stall_count = 0
            return True
        self.stall_count += 1
        return self.prefer_later and score == self.best_score
