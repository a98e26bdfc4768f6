"""The coordinates of a node table or of a `Section`, and the annotation table of a section."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.readers.section import Section
from amgcn.data.readers.tables.columns import require_numbers
from amgcn.data.readers.tables.formats import convert_frame_to_arrow
from amgcn.data.readers.tables.nodes import NodeTable
from amgcn.data.readers.tables.table import Table
from amgcn.data.spatial import validate_coordinates
from amgcn.runtime.errors import InputError, format_examples, format_option, format_suggestion
from amgcn.settings.source import DEFAULT_COORDINATES, DataSource, format_spatial_option

logger = logging.getLogger(__name__)

INDEX_COLUMN = "obs_names"


def open_annotations(
    section: Section, source: DataSource, schema: Mapping[str, str] | None
) -> NodeTable:
    """Return the `obs` of `section` as a node table, whose columns are never features.

    `schema` is None at training; see `NodeTable`.
    """
    for key in "categorical", "text", "source", "target", "weight", "edge_time", "relation", "path":
        if value := getattr(source, key):
            raise InputError(
                f"{format_option(key)} has no effect on {section.name}, whose features are its "
                "genes and whose edges come from its coordinates",
                parameter=key,
                value=value,
            )
    obs = section.obs.drop(columns=INDEX_COLUMN, errors="ignore")
    columns = convert_frame_to_arrow(obs)
    rows = pa.table(
        [pa.array(section.ids), *columns.columns], [INDEX_COLUMN, *columns.column_names]
    )
    table = Table.from_arrow(rows, section.name)
    if not source.id or (schema is not None and not table.find_column(source.id)):
        source = replace(source, id=INDEX_COLUMN)
    ignored = filter(None, map(table.find_column, source.get_table_values("ignore", "nodes")))
    return NodeTable(table, "obs", source, set(ignored), None if schema is None else {})


def read_coordinates(
    nodes: NodeTable | None, section: Section | None, source: DataSource
) -> tuple[str, NDArray] | None:
    """Read the coordinates that `source` names, or else the default ones of `section`.

    Returns
    -------
    (name, coordinates) : (str, ndarray of shape (n_nodes, 2) or (n_nodes, 3)), or None
        `name` is the value of `source.coordinates` that selects them.
    """
    names = source.coordinate_names
    if not names and (source.coordinates or section is None):
        return None
    if nodes is None:
        raise InputError(
            f"{format_option('coordinates')} requires {format_option('nodes')}",
            parameter="coordinates",
            value=source.coordinates,
        )
    table = nodes.table
    if section and len(names) < 2:
        name = names[0] if names else DEFAULT_COORDINATES
        if name not in section.obsm and not names and not section.requires_coordinates:
            if not section.graphs:
                logger.info(f"{section.name} has no cell positions, so there is no spatial graph")
            return None
        coordinates = _read_obsm(section, name)
        origin = f"{section.name}: obsm[{name!r}]"
    elif len(names) < 2:
        raise InputError(
            f"{format_option('coordinates')} must name 2 or 3 columns of {table.origin}, such as "
            f"x,y, got {source.coordinates!r}",
            parameter="coordinates",
            value=source.coordinates,
        )
    else:
        name = ",".join(nodes.coordinate_columns)
        coordinates = np.column_stack(
            [
                require_numbers(table, nodes.rows, column, "coordinates")
                for column in nodes.coordinate_columns
            ]
        ).astype(np.float64)
        origin = f"{table.origin}: columns {name}"
    validate_coordinates(coordinates, nodes.ids, origin)
    return name, coordinates


def _read_obsm(section: Section, key: str) -> Any:
    if key not in section.obsm:
        keys = format_examples(section.obsm, 12) or "none"
        raise InputError(
            f"{section.name} has no coordinates in obsm[{key!r}]"
            f"{format_suggestion(key, section.obsm)}; the keys of obsm are {keys}. Name a key or "
            f"columns of obs, as in {format_spatial_option('coordinates', 'x,y')}, or train "
            f"without a spatial graph with {format_spatial_option('coordinates', 'none')}",
            parameter="coordinates",
            value=key,
        )
    try:
        return np.array(section.obsm[key], np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{section.name}: the coordinates in obsm[{key!r}] must be a dense array of numbers",
            parameter="coordinates",
            value=key,
        ) from error
