"""Conversion of an AnnData object and an estimator's other arguments to a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from amgcn.data.alignment import NodeIndex, to_label_array
from amgcn.data.conversion import convert_graphs, encode_aligned_labels
from amgcn.data.dataset import Dataset
from amgcn.data.edge_forms import to_graph_dict
from amgcn.data.frames import is_pandas
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.section import Section
from amgcn.data.values import decode_values, factorize_values
from amgcn.runtime.errors import InputError, format_examples, format_suggestion
from amgcn.settings.source import DataSource

GROUP_COLUMN = "amgcn_group"


def select_obs_values(adata: Any, values: Any, parameter: str) -> Any:
    """Return the column of `adata.obs` that `values` names, or `values` unless it is a string.

    The result has no index if it has that of `adata`, which may repeat ids.
    """
    if isinstance(values, str):
        if values not in adata.obs:
            raise InputError(
                f"{parameter} must be a column of obs ({format_examples(adata.obs, 12)}), got "
                f"{values!r}{format_suggestion(values, map(str, adata.obs))}",
                parameter=parameter,
                value=values,
            )
        values = adata.obs[values]
    if is_pandas(values) and values.index.equals(adata.obs_names) and values.ndim == 1:
        return to_label_array(values)
    return values


def convert_anndata(
    adata: Any,
    y: Any,
    graph: Any,
    groups: Any,
    source: DataSource,
    schema: Mapping[str, str] | None = None,
    model_classes: Sequence[str] | None = None,
    type_schema: Mapping[str, Any] | None = None,
) -> Dataset:
    """Convert `adata` as its .h5ad file would be read. It is not modified.

    Parameters
    ----------
    adata : AnnData
    y : str, array-like of shape (n_cells,) or (n_cells, n_classes), or None
        The labels, or their column of `obs`. None selects a column named label or class, if any.
    graph : graph, list or dict of graphs, or None
        It replaces the spatial graph, unless `source.coordinates` is set.
    groups : str, array-like of shape (n_cells,), or None
        The section of each cell, or their column of `obs`.
    source : DataSource
        The task and the data options.
    schema, model_classes, type_schema
        The column kinds, the classes and the type schema of a fitted model. None at training.
    """
    from amgcn.data.readers.tables.join import read_tables  # Arrow is slow to import
    from amgcn.data.readers.tables.schemas import get_table_schema

    section = Section.from_anndata(adata, "adata", source.expression_layer)
    index = NodeIndex(len(section.ids), section.ids, has_index=True)
    options = LabelOptions(source.task, source.unlabelled, model_classes)
    if isinstance(y, str):
        source = replace(source, label=y)
    if y is not None:
        y = select_obs_values(adata, y, "y")
        section.labels, task = encode_aligned_labels(y, index, options)
        source = replace(source, task=task)
    if groups is not None:
        values = index.align_values(select_obs_values(adata, groups, "groups"), "groups").ravel()
        column = groups if isinstance(groups, str) else GROUP_COLUMN
        section.obs = section.obs.assign(**{column: decode_values(*factorize_values(values))})
        source = replace(source, group=column)
    stored = None if schema is None else get_table_schema(type_schema)
    edge_lists = convert_graphs(to_graph_dict(graph), index, source, stored)
    section.graphs = {name: index.align_edges(edges) for name, edges in edge_lists.items()}
    section.requires_coordinates = not section.graphs
    return read_tables(source, options, schema, section, type_schema)
