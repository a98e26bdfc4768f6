"""MATLAB files: up to version 7 through SciPy, and version 7.3, which is HDF5, through h5py."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from amgcn.data.values import decode_values, factorize_values
from amgcn.kernels.matrices import to_csr
from amgcn.runtime.errors import MissingExtraError
from amgcn.runtime.memory import require_memory


def read_mat(path: Path) -> dict[str, Any]:
    """Return the variables at `path` by name. Cell arrays of scalars become string arrays."""
    from scipy.io import loadmat, matlab

    try:
        contents = loadmat(path, spmatrix=False)
    except NotImplementedError:
        contents = _read_hdf5(path)
    except matlab.MatReadError as error:
        raise ValueError(error) from error
    variables = {key: value for key, value in contents.items() if not key.startswith("__")}
    for key, value in variables.items():
        if value.dtype == object and all(np.size(cell) < 2 for cell in value.ravel()):
            cells = [np.ravel(cell) for cell in value.ravel()]
            variables[key] = decode_values(*factorize_values(cells))
    return variables


def _read_hdf5(path: Path) -> dict[str, Any]:
    try:
        import h5py
    except ImportError as error:
        raise MissingExtraError(
            f"{path} is a MATLAB 7.3 file, which needs h5py. Save it with the option -v7, or run "
            'pip install ".[mat]" in the AM-GCN checkout under Python 3.14; h5py has no build '
            "for 3.15"
        ) from error

    def load_array(dataset: Any) -> Any:
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"{dataset.name} is stored in another file")
        require_memory(dataset.nbytes, f"{dataset.name} in {path}", "save it as a sparse matrix")
        return dataset[()]

    def load_variable(node: Any) -> Any:
        if "MATLAB_sparse" in node.attrs:
            indptr = load_array(node["jc"])
            values, rows = (
                load_array(node[key]) if key in node else np.empty(0, int) for key in ("data", "ir")
            )
            shape = int(node.attrs["MATLAB_sparse"]), len(indptr) - 1
            return to_csr(sp.csc_array((values, rows, indptr), shape=shape))
        if isinstance(node, h5py.Group) or node.attrs.get("MATLAB_empty"):  # a struct, or []
            return np.empty(0)
        array = np.transpose(load_array(node))  # MATLAB is column-major
        if node.attrs.get("MATLAB_class") == b"char":
            return np.array([row.tobytes().decode("utf-16-le") for row in array])
        if array.dtype == object:  # a cell array holds references
            cells = (load_variable(node.file[reference]) for reference in array.ravel())
            return np.fromiter(cells, object, array.size)
        return array

    with h5py.File(path, "r") as file:
        keys = (key for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink))
        return {key: load_variable(file[key]) for key in keys if not key.startswith("#")}
