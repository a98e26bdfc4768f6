"""The check that a user's model can be restored from its state dict, which is all that is saved."""

import numpy as np
import torch
from numpy.typing import NDArray

from amgcn.data.dataset import Split
from amgcn.methods.base import Target
from amgcn.runtime.errors import InputError
from amgcn.training.devices import isolate_torch_state
from amgcn.training.loop import EpochRecord, get_selection_key, select_epoch
from amgcn.training.trainers import FullBatchTrainer, build_trainer

TOLERANCE = 1e-3


def require_restorable(
    trainer: FullBatchTrainer, history: list[EpochRecord], labels: NDArray, split: Split, seed: int
) -> None:
    """Raise `InputError` unless a new instance with the trained weights gives the same output.

    Parameters
    ----------
    trainer : FullBatchTrainer
        Holds the trained method.
    history : list of dict
        The epoch records. The new instance must reproduce the selected epoch's validation score.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        Labels, encoded for the method's task.
    split : Split
        Its validation nodes are compared or, if it has none, its training nodes.
    seed : int
        The run's seed.
    """
    method = trainer.method
    settings = method.settings
    nodes = split.validation if len(split.validation) else split.train
    target = Target.from_nodes(method.problem, nodes, labels)
    with isolate_torch_state(method.problem.device, seed):
        restored = build_trainer(method.problem, memory_fraction=0.5)
        try:
            restored.method.restore(method.state_dict())
        except RuntimeError as error:
            raise InputError(
                f"a new instance of {settings.name} cannot load the trained state dict, so its "
                "saved model would be unusable. The constructor must register every parameter and "
                f"buffer with its final shape. {' '.join(str(error).split())}"
            ) from error
        actual = restored.predict_rows(target.rows).log_probabilities.cpu()
        expected = trainer.predict_rows(target.rows).log_probabilities.cpu()
    is_equal = torch.allclose(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)
    record = select_epoch(history, get_selection_key(method, settings.select))
    if (score := record.get(f"validation_{settings.metric}")) is not None:
        is_equal &= bool(np.isclose(target.score(settings.metric, actual), score, atol=TOLERANCE))
    if not is_equal:
        raise InputError(
            f"{settings.name} does not reproduce the selected epoch when it is restored from its "
            "state dict, so its scores and its saved model would be wrong. Store every tensor "
            "that forward reads as a parameter or with register_buffer, and pass "
            "training=self.training to dropout"
        )
