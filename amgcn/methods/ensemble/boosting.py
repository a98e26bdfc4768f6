"""Training and prediction with LightGBM, whose models are stored in its text format."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from numpy.typing import NDArray

from amgcn.runtime.deadline import check_deadline, should_stop_training
from amgcn.runtime.lightgbm_loader import get_lightgbm_thread_count, import_lightgbm

# Numbers of rounds, which are divided by the learning rate.
PATIENCE_AT_UNIT_LR = 2  # of early stopping
FIRST_CHECK_AT_UNIT_LR = 5  # of redundancy


def build_parameters(objective: str, lr: float, train_count: int) -> dict[str, Any]:
    """Return the parameters of small trees with random thresholds, for `train_count` nodes."""
    return {
        "objective": objective,
        "learning_rate": lr,
        "num_leaves": 15,
        "extra_trees": True,
        "max_bin": 63,
        "min_data_in_leaf": min(10, train_count // 20 + 1),
        "lambda_l2": 5,
        "early_stopping_round": round(PATIENCE_AT_UNIT_LR / lr),
        "seed": int(torch.randint(2**31, ())),
        "num_threads": get_lightgbm_thread_count(),
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "verbose": -1,
    }


def train_booster(
    parameters: dict[str, Any],
    rounds: int,
    train: Any,
    validation: Any,
    is_redundant: Callable[[Any], bool] = lambda booster: False,
) -> str:
    """Boost until early stopping or the deadline, and return the model as text.

    Parameters
    ----------
    parameters : dict
        LightGBM's parameters.
    rounds : int
        Maximum number of rounds.
    train, validation : lightgbm.Dataset
    is_redundant : callable, optional
        Takes the `lightgbm.Booster` at doubling intervals, and returns whether to stop.
    """
    first_check = math.ceil(FIRST_CHECK_AT_UNIT_LR / parameters["learning_rate"])
    check_rounds = {first_check * 2**power for power in range(rounds.bit_length())}

    def stop_if_due(state: Any) -> None:
        is_check_round = state.iteration + 1 in check_rounds
        if should_stop_training() or (is_check_round and is_redundant(state.model)):
            raise import_lightgbm().EarlyStopException(state.iteration, [])

    check_deadline()
    booster = import_lightgbm().train(
        parameters,
        train,
        rounds,
        [validation.set_reference(train)],
        callbacks=[stop_if_due],
        keep_training_booster=True,  # which skips a conversion to text and back
    )
    return booster.model_to_string()


def predict_raw_scores(booster: Any, table: NDArray) -> NDArray:
    """Return the sum of the trees of the `lightgbm.Booster` `booster` for each row of `table`."""
    return booster.predict(table, raw_score=True, num_threads=get_lightgbm_thread_count())


@lru_cache(16)  # An explanation scores the same models hundreds of times.
def load_predictor(model: str) -> Callable[[NDArray], NDArray]:
    """Return the function from a table to the raw scores of `model`, from `train_booster`."""
    return partial(predict_raw_scores, import_lightgbm().Booster(model_str=model))
