"""Readers of node, edge and label tables, which are held as Arrow columns and joined by id.

Modules, from the entry points down:

- `join`, `one_type`: join the tables of one node type into a `Dataset`.
- `typed_files`, `typed_inputs`, `typed_join`: open the tables of several types, and join them into
  a `TypedGraph`.
- `typed_edges`, `end_types`, `relations`, `predicted_type`, `node_ids`: decide which type each
  column refers to, and look up its ids.
- `schemas`: the decisions that a saved model stores.
- `sources`, `options`: open a file with the options that apply to its role, and validate them.
- `node_join`: joins the node table and the label table of one type.
- `nodes`, `edges`, `edge_columns`: assign a role (id, label, endpoint, weight, ...) to each column.
- `matrices`: reads adjacency and similarity matrices.
- `times`, `edge_times`: parse the time columns, and reconcile those of nodes and edges.
- `positions`: reads the coordinates, and opens the annotations of a tissue section.
- `columns`, `dates`, `leakage`: parse the feature columns, and exclude copies of the label.
- `table`: the format-independent `Table`.
- `layout`, `delimited`, `formats`, `graph_files`, `arrow_types`: the file formats.
"""
