"""The options that locate and describe the data. Each has the name of its [Data_Setting] key."""

from argparse import ArgumentParser


def add_data_options(parser: ArgumentParser) -> None:
    """Add the "data" and "spatial data" groups of options to `parser`."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "-d",
        "--dataset",
        metavar="NAME|PATH",
        help="citeseer, uai, acm, BlogCatalog, flickr, coraml, demo, case1, case2; pyg:Class/Name; "
        "or a .npz, .mat, .h5ad, .graphml, .gml, .gexf, .net, 10x matrix, directory or zip",
    )
    group.add_argument(
        "--array",
        metavar="ROLE=KEY",
        action="append",
        help="the key of an array in a .npz or .mat, such as graph=W; repeatable",
    )
    group.add_argument(
        "--nodes",
        metavar="[TYPE=]FILE",
        action="append",
        help="a table with one row per node; repeatable, with one table for each node type",
    )
    group.add_argument(
        "--edges",
        metavar="[TYPE-TYPE=]FILE",
        action="append",
        help="an edge table, matrix or graph file, with its end types if they are ambiguous; "
        "repeatable",
    )
    group.add_argument(
        "--labels", metavar="FILE", help="a table of ids and labels, if --nodes has no labels"
    )
    group.add_argument(
        "--id",
        metavar="COLUMN",
        action="append",
        help="the id column (default: id, node, or the first); repeatable for several types",
    )
    group.add_argument(
        "--label", metavar="COLUMN", help="the label column (default: label or class)"
    )
    group.add_argument(
        "--split",
        metavar="COLUMN",
        help="the column whose values are train, validation and test (default: split)",
    )
    group.add_argument(
        "--group",
        metavar="COLUMN",
        help="the group column; no split separates the nodes of a group",
    )
    group.add_argument(
        "--source",
        metavar="COLUMN",
        help="the edges' source column (default: source, src, from, ...)",
    )
    group.add_argument(
        "--target",
        metavar="COLUMN",
        help="the edges' target column (default: target, dst, to, ...)",
    )
    group.add_argument(
        "--weight", metavar="COLUMN", help="the edge weight column (default: weight)"
    )
    group.add_argument(
        "--ignore", metavar="COLUMN", action="append", help="a column to exclude; repeatable"
    )
    group.add_argument(
        "--categorical",
        metavar="COLUMN",
        action="append",
        help="a numeric column to treat as categorical; repeatable",
    )
    group.add_argument(
        "--text", metavar="COLUMN", action="append", help="a column of free text; repeatable"
    )
    group.add_argument(
        "--sep",
        metavar="CHAR",
        action="append",
        help="the separator: a character, tab or space; edges:VALUE applies to that table only",
    )
    group.add_argument(
        "--header",
        metavar="yes|no",
        action="append",
        nargs="?",
        const="yes",
        help="whether the first row names the columns; edges:VALUE applies to that table only",
    )
    group.add_argument(
        "--unlabelled",
        metavar="VALUE",
        help="the label that marks an unlabelled node, besides an empty cell",
    )
    group.add_argument(
        "--task",
        help="classification (the default), multi-label, regression, clustering or link-prediction",
    )
    group.add_argument(
        "--directed", action="store_true", default=None, help="keep each edge's direction"
    )
    _add_type_and_time_options(parser)
    _add_spatial_options(parser)


def _add_type_and_time_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("node types, time and links")
    group.add_argument(
        "--relation",
        metavar="COLUMN",
        action="append",
        help="a column whose values link the rows that share them; repeatable",
    )
    group.add_argument(
        "--path",
        metavar="TYPE-TYPE-...",
        action="append",
        help="a path from the predicted type, instead of the automatic ones; repeatable",
    )
    group.add_argument(
        "--time",
        metavar="COLUMN",
        action="append",
        help="the nodes' times: the split follows them, and no node reads anything later",
    )
    group.add_argument("--edge-time", metavar="COLUMN", action="append", help="the edges' times")
    group.add_argument(
        "--links",
        dest="link_table",
        metavar="FILE",
        help="the edges to predict (default: the only graph)",
    )


def _add_spatial_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("spatial data")
    group.add_argument(
        "--coordinates",
        metavar="X,Y|KEY",
        help="the columns or the key of obsm (default: spatial) that build the graph within each "
        "--group, or none",
    )
    group.add_argument(
        "--spatial-k", metavar="K", help="the number of nearest nodes to link (default: 6)"
    )
    group.add_argument(
        "--expression-layer",
        metavar="NAME",
        help="the layer of an .h5ad to read instead of X, or raw",
    )
    group.add_argument(
        "--raw-counts",
        metavar="auto|yes|no",
        help="whether the values are counts to normalise (default: auto)",
    )
    group.add_argument(
        "--max-genes",
        metavar="N",
        help="the number of variable genes to select (default: 3000); 0 keeps all",
    )
