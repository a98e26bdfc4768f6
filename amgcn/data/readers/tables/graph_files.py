"""Readers of GraphML, GML, GEXF, Pajek and adjacency-list files, based on NetworkX."""

import re
from pathlib import Path

import networkx as nx
import pyarrow as pa

from amgcn.data.readers.tables.formats import build_table
from amgcn.data.text import open_bytes, open_text
from amgcn.data.values import to_text
from amgcn.runtime.errors import InputError

# Attributes that the formats reserve for drawing or for internal keys.
NODE_METADATA = "viz", "graphics", "spells"
EDGE_METADATA = "id", "key", "networkx_key", *NODE_METADATA


def read_node_table(path: Path, format_name: str) -> pa.Table:
    """Read the nodes in `path` into the column id, and one column for each node attribute."""
    graph = _read_graph(path, format_name)
    defaults = graph.graph.get("node_default", {})
    return build_table(
        [
            {"id": to_text(node), **_select_node_attributes(defaults | attributes)}
            for node, attributes in graph.nodes(data=True)
        ]
    )


def _select_node_attributes(attributes: dict[str, object]) -> dict[str, object]:
    return {
        "id_attribute" if key == "id" else key: value
        for key, value in attributes.items()
        if key not in NODE_METADATA
    }


def read_edge_table(path: Path, format_name: str, directed: bool) -> pa.Table:
    """Read the edges of a graph file.

    Parameters
    ----------
    path : Path
        The graph file.
    format_name : str
        A result of `get_graph_format`.
    directed : bool
        Whether to list an undirected edge in both directions.

    Returns
    -------
    pyarrow.Table
        The columns source and target, and one column for each edge attribute.
    """
    graph = _read_graph(path, format_name)
    defaults = graph.graph.get("edge_default", {})
    if any("weight" in attributes for *_, attributes in graph.edges(data=True)):
        defaults = {"weight": 1} | defaults
    if directed:
        graph = graph.to_directed(as_view=True)
    rows = []
    for source, target, attributes in graph.edges(data=True):
        features = {
            key: value
            for key, value in (defaults | attributes).items()
            if key not in ("source", "target", *EDGE_METADATA)
        }
        rows.append({"source": to_text(source), "target": to_text(target), **features})
    return build_table(rows) if rows else pa.table({"source": [], "target": []})


def _read_graph(path: Path, format_name: str) -> nx.Graph:
    try:
        graph = _parse_graph_file(path, format_name)
    except InputError:
        raise
    except (
        nx.NetworkXException,
        SyntaxError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
        RecursionError,
    ) as error:
        raise InputError(f"{path} is not a valid {format_name} file: {error}") from error
    # GEXF and Gephi repeat the id as the display label, which is not a class label.
    if all(label in (node, None) for node, label in graph.nodes(data="label")):
        for attributes in graph.nodes.values():
            attributes.pop("label", None)
    return graph


def _parse_graph_file(path: Path, format_name: str) -> nx.Graph:
    if format_name in ("GraphML", "GEXF"):
        with open_bytes(path) as stream:
            return nx.read_graphml(stream) if format_name == "GraphML" else nx.read_gexf(stream)
    with open_text(path) as stream:
        lines = list(filter(None, map(str.strip, stream)))
    if format_name == "GML":
        return _parse_gml(lines)
    if format_name == "Pajek":
        return _parse_pajek(lines)
    return nx.parse_adjlist(lines, create_using=nx.DiGraph)


def _parse_gml(lines: list[str]) -> nx.Graph:
    """Parse GML. Nodes are named by label if the labels are distinct strings, and else by id."""
    graph = nx.parse_gml(lines, label=None)
    labels = dict(graph.nodes(data="label"))
    if len({label for label in labels.values() if isinstance(label, str)}) == len(graph):
        return nx.relabel_nodes(graph, labels)
    return graph


def _parse_pajek(lines: list[str]) -> nx.Graph:
    if any(re.match(r"\*(edges|arcs)list", line, re.IGNORECASE) for line in lines):
        raise ValueError("*Edgeslist and *Arcslist are unsupported; save it with *Edges or *Arcs")
    graph = nx.parse_pajek([line for line in lines if not line.startswith("%")])
    if not len(graph):
        raise ValueError("it has no *Vertices line")
    for attributes in graph.nodes.values():
        for key in "id", "x", "y", "shape":  # the line number and the drawing attributes
            attributes.pop(key, None)
    return graph
