"""Paths from the predicted type: their automatic discovery, their names, and parsing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.runtime.errors import InputError, format_option, format_suggestion

MAX_PATH_COUNT = 8  # paths of one step are never omitted, so they may exceed it
MAX_SHORT_LENGTH = 2  # a longer path is automatic only if no other reaches its last type
MAX_AUTOMATIC_LENGTH = 4
MAX_PATH_LENGTH = 8
REVERSE_DIRECTIONS = {"outgoing": "incoming", "incoming": "outgoing", "both": "both"}


class Step(NamedTuple):
    """One traversal of an edge set, from the type `source` to the type `target`.

    `direction` is "outgoing" along the edges, "incoming" against them, or "both" for undirected
    edges within a type.
    """

    edge_set: str
    direction: str
    source: str
    target: str

    def reverse(self) -> Step:
        """Return the step from `target` to `source` over the same edges."""
        return Step(self.edge_set, REVERSE_DIRECTIONS[self.direction], self.target, self.source)

    @property
    def explicit_name(self) -> str:
        """The part of a path's name that selects this step among all from `source`."""
        is_directed = self.source == self.target and self.direction != "both"
        suffix = f"_{self.direction}" if is_directed else ""
        return f"{self.edge_set}{suffix}-{self.target}"


type Path = tuple[Step, ...]


def load_path(fields: Sequence[Sequence[str]]) -> Path:
    """Return the path whose steps are stored as the lists `fields`."""
    return tuple(Step(*step_fields) for step_fields in fields)


def reverse_path(path: Path) -> Path:
    """Return the steps that retrace `path` from its end."""
    return tuple(step.reverse() for step in reversed(path))


def list_steps(graph: TypedGraph) -> list[Step]:
    """Return the steps over each edge set of `graph`, except one that only reverses another."""
    steps = []
    for index, edges in enumerate(graph.edges):
        if any(_is_reverse_copy(edges, other) for other in graph.edges[:index]):
            continue
        step = Step(edges.name, "outgoing", edges.source_type, edges.target_type)
        if step.source == step.target and not graph.directed:
            steps.append(step._replace(direction="both"))
        else:
            steps += [step, step.reverse()]
    return steps


def _is_reverse_copy(edges: EdgeSet, other: EdgeSet) -> bool:
    """Return whether `edges` are `other` reversed, as in an undirected `HeteroData`."""
    if (
        edges.source_type == edges.target_type
        or (edges.source_type, edges.target_type) != (other.target_type, other.source_type)
        or len(edges.pairs) != len(other.pairs)
        or edges.numbers.keys() - other.numbers.keys()
        or edges.categories.keys() - other.categories.keys()
    ):
        return False
    codes = np.sort(edges.pairs @ np.array([2**32, 1]))
    return np.array_equal(codes, np.sort(other.pairs @ np.array([1, 2**32])))


def is_direct_graph(path: Path) -> bool:
    """Return whether `path` is one step within the predicted type, whose edges are its graph."""
    return len(path) == 1 and path[0].source == path[0].target


def find_paths(steps: Sequence[Step], predicted_type: str) -> list[Path]:
    """Return the short paths from `predicted_type`, by increasing length.

    They are all paths of one step and, up to `MAX_PATH_COUNT` paths in total, the shortest path to
    each other type and then the remaining paths of two steps. No path reverses its last step or
    passes through `predicted_type`.
    """
    paths: list[Path] = [(step,) for step in steps if step.source == predicted_type]
    reached_types = {predicted_type, *(path[-1].target for path in paths)}
    novel_paths = []
    other_paths = []
    frontier = paths
    for length in range(2, MAX_AUTOMATIC_LENGTH + 1):
        extensions = [
            (*path, step)
            for path in frontier
            for step in steps
            if step.source == path[-1].target != predicted_type and step != path[-1].reverse()
        ]
        frontier = []
        for path in extensions:
            if path[-1].target not in reached_types:
                reached_types.add(path[-1].target)
                frontier.append(path)
            elif length <= MAX_SHORT_LENGTH:
                other_paths.append(path)
        novel_paths += frontier
    longer_paths = [*novel_paths, *other_paths][: max(0, MAX_PATH_COUNT - len(paths))]
    return paths + sorted(longer_paths, key=len)


def format_path(path: Path, steps: Sequence[Step]) -> str:
    """Return the types of `path` joined by "-", with an edge set's name where `steps` need it."""
    parts = [path[0].source]
    for step in path:
        count = sum((other.source, other.target) == (step.source, step.target) for other in steps)
        parts.append(step.target if count == 1 else step.explicit_name)
    return "-".join(parts)


def parse_path(text: str, steps: Sequence[Step], predicted_type: str) -> Path:
    """Return the path that `text` names, such as "author-paper" or "author-writes-paper".

    Raises
    ------
    InputError
        If `text` names no path from `predicted_type`, or several.
    """

    def build_error(reason: str) -> InputError:
        return InputError(f"{format_option('path', text)} {reason}", parameter="path", value=text)

    if not text.startswith(f"{predicted_type}-"):
        examples = [format_path(path, steps) for path in find_paths(steps, predicted_type)]
        raise build_error(
            f"must start with the predicted type, {predicted_type}, and name at least one more; "
            f"the automatic paths are {', '.join(examples) or 'none'}"
        )
    # Names may contain "-", so the text is matched against them instead of being split.
    prefixes = list(_match_prefixes((), predicted_type, text[len(predicted_type) :], steps))
    paths = list(dict.fromkeys(path for path, remainder in prefixes if not remainder))
    if len(paths) > 1:
        names = " or ".join(format_path(path, steps) for path in paths[:4])
        raise build_error(f"is ambiguous; name the edges, as in {names}")
    if paths:
        return paths[0]
    path, remainder = min(prefixes, key=lambda prefix: len(prefix[1]))
    if len(path) == MAX_PATH_LENGTH:
        raise build_error(f"has more than {MAX_PATH_LENGTH} steps")
    source = path[-1].target if path else predicted_type
    choices = [format_path((step,), steps) for step in steps if step.source == source]
    attempt = f"{source}-{remainder.split('-')[1]}"
    raise build_error(
        f"has no edges for the step {attempt}{format_suggestion(attempt, choices)}; "
        f"the steps from {source} are {', '.join(choices) or 'none'}"
    )


def _match_prefixes(
    path: Path, source: str, text: str, steps: Sequence[Step]
) -> Iterator[tuple[Path, str]]:
    """Yield `path` and each extension from `source` that `text` starts with, with the rest."""
    yield path, text
    if len(path) == MAX_PATH_LENGTH:
        return
    for step in steps:
        for name in dict.fromkeys(
            [step.target, f"{step.edge_set}-{step.target}", step.explicit_name]
        ):
            if step.source == source and f"{text}-".startswith(f"-{name}-"):
                yield from _match_prefixes((*path, step), step.target, text[len(name) + 1 :], steps)


def fold_path(path: Path) -> Path:
    """Return the first half of `path` if the second retraces it from another type, else `path`.

    The graph of the half links the nodes that share its ends, which is what the whole means.
    """
    half = path[: len(path) // 2]
    is_symmetric = path[len(half) :] == reverse_path(half)
    return half if is_symmetric and half[-1].target != path[0].source else path
