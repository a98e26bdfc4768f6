"""A complete run of the literal implementation on Citeseer, from reading files to the last epoch.

Usage: python -m benchmarks.authors_process DATASET_DIRECTORY DEVICE
"""

import configparser
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import ROOT
from tests import literal


def main(directory: Path, device: str) -> None:
    """Train on the files in `directory`, and print each epoch's log entry as JSON."""
    ini = configparser.ConfigParser()
    ini.read(ROOT / "config/20citeseer.ini")
    setup = ini["Model_Setup"]
    edges, knn_edges, labels, train_nodes, test_nodes = (
        np.loadtxt(directory / name, dtype=int)
        for name in ("citeseer.edge", "knn/c7.txt", "citeseer.label", "train20.txt", "test20.txt")
    )
    features = torch.tensor(np.loadtxt(directory / "citeseer.feature"), dtype=torch.float32)
    graphs = [literal.build_propagation(pairs, len(features)) for pairs in (edges, knn_edges)]

    torch.manual_seed(int(setup["seed"]))
    model = literal.Model(
        features.shape[1],
        int(ini["Data_Setting"]["class_num"]),
        int(setup["nhid1"]),
        int(setup["nhid2"]),
        float(setup["dropout"]),
    ).to(device)
    optimiser = torch.optim.Adam(
        model.parameters(), float(setup["lr"]), weight_decay=float(setup["weight_decay"])
    )
    epochs = literal.iterate_epochs(
        model,
        optimiser,
        [tensor.to(device) for tensor in (features, *graphs)],
        torch.tensor(labels, device=device),
        train_nodes,
        test_nodes,
        float(setup["beta"]),
        float(setup["theta"]),
    )
    print(json.dumps(list(islice(epochs, int(setup["epochs"])))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
