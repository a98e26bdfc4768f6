"""The ini key `channels`, which selects the channels of AM-GCN that are enabled."""

from collections.abc import Sequence

from amgcn.runtime.errors import InputError, format_suggestion
from amgcn.settings.keys import Settings
from amgcn.settings.kinds import Subset

CHANNELS_KEY = Subset(
    "all",
    "the enabled [channels](method.md#disabling-channels), joined by `+`: `topology`, `feature`, "
    "`common`, or the name of a graph",
    ("topology", "feature", "common"),
)
DIRECTIONS = "outgoing", "incoming"


def list_disabled_channels(settings: Settings, graph_names: Sequence[str]) -> list[int]:
    """Return the channels that `settings.channels` omits.

    Parameters
    ----------
    settings : Settings
    graph_names : sequence of str
        The names of the model's graphs, without the kNN graph.

    Returns
    -------
    list of int
        Indices into `(*graph_names, "feature", "common")`.

    Raises
    ------
    InputError
        If `settings.channels` has a name that selects no channel.
    """
    # A user's constructor may have its own keyword `channels`, which replaces this key.
    if not isinstance(settings.keys["channels"], Subset) or settings.channels == "all":
        return []
    indices_by_name = _index_channels(graph_names)
    disabled = set(range(len(graph_names) + 2))
    for name in settings.channels.split("+"):
        if name not in indices_by_name:
            raise InputError(
                f"channels must be all, or any of {', '.join(indices_by_name)} joined by +, "
                f"got {name!r}{format_suggestion(name, indices_by_name)}",
                parameter="channels",
                value=settings.channels,
            )
        disabled.difference_update(indices_by_name[name])
    return sorted(disabled)


def _index_channels(graph_names: Sequence[str]) -> dict[str, list[int]]:
    """Map each valid name to its channels. A channel's own name overrides that of a group."""
    groups = {"topology": list(range(len(graph_names)))}
    directed_groups: dict[str, list[int]] = {}
    for index, name in enumerate(graph_names):
        stem, _, direction = name.rpartition("_")
        if stem and direction in DIRECTIONS:
            directed_groups.setdefault(stem, []).append(index)
            directed_groups.setdefault(direction, []).append(index)
    channels = {name: [index] for index, name in enumerate([*graph_names, "feature", "common"])}
    return groups | directed_groups | channels
