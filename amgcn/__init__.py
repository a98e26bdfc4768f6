"""AM-GCN: adaptive multi-channel graph convolutional networks (Wang et al., KDD 2020).

The public names are imported on first use, so that `amgcn --help` does not import torch.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amgcn.runtime.pyg_compat import PygFinder

if TYPE_CHECKING:
    from amgcn.data.conversion import from_pyg
    from amgcn.estimators.classifier import AMGCNClassifier
    from amgcn.estimators.clusterer import AMGCNClusterer
    from amgcn.estimators.link_predictor import AMGCNLinkPredictor
    from amgcn.estimators.on_graph import OnGraph
    from amgcn.estimators.regressor import AMGCNRegressor
    from amgcn.kernels.sparse import prepare
    from amgcn.models import SFGCN, Encoder
    from amgcn.runtime.errors import InputError
    from amgcn.utils import knn_graph

# layers.py, models.py and utils.py are in the repository root in a clone, and in top/ in a wheel.
# They are imported as amgcn.layers and so on, to avoid clashing with a user's modules.
_WHEEL_DIRECTORY = Path(__file__).with_name("top")
__path__.append(str(_WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _WHEEL_DIRECTORY.parents[1]))

sys.meta_path.insert(0, PygFinder())

__version__ = "3.0.0"
__all__ = [
    "SFGCN",
    "AMGCNClassifier",
    "AMGCNClusterer",
    "AMGCNLinkPredictor",
    "AMGCNRegressor",
    "Encoder",
    "InputError",
    "OnGraph",
    "from_pyg",
    "knn_graph",
    "prepare",
]

_DEFINING_MODULES = {
    "AMGCNClassifier": "estimators.classifier",
    "AMGCNClusterer": "estimators.clusterer",
    "AMGCNLinkPredictor": "estimators.link_predictor",
    "AMGCNRegressor": "estimators.regressor",
    "OnGraph": "estimators.on_graph",
    "Encoder": "models",
    "InputError": "runtime.errors",
    "SFGCN": "models",
    "from_pyg": "data.conversion",
    "knn_graph": "utils",
    "prepare": "kernels.sparse",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'amgcn' has no attribute {name!r}")
    return getattr(import_module(f"amgcn.{_DEFINING_MODULES[name]}"), name)
