"""Detection of placeholders, the label values that mean "unlabelled", for every task."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from amgcn.data.values import (
    MISSING_VALUES,
    find_near_duplicates,
    match_values,
    normalize_text,
    parse_number,
)
from amgcn.runtime.errors import InputError, format_examples, format_option

logger = logging.getLogger(__name__)

PLACEHOLDER_WORDS = MISSING_VALUES - {"none"} | {"unknown", "unlabelled", "unlabeled", "missing"}
NEGATIVE_SENTINEL_PATTERN = re.compile(r"-(9+|10{2,})")
POSITIVE_SENTINEL_PATTERN = re.compile(r"9{2,}|255|65535")
ALL_NINES = [10**digits - step for digits in range(3, 10) for step in (1, 0.1)]  # 999, 999.9, ...
TARGET_SENTINELS = [-1, -9, -99, -99.9, -100, -1000, *ALL_NINES, *(-value for value in ALL_NINES)]
SMALL_CLASS_COUNT = 20
MIN_SPIKE_RATIO = 5  # of a sentinel's count to that of the most frequent other target


@dataclass(frozen=True)
class LabelOptions:
    """Options that control how labels are parsed.

    Attributes
    ----------
    task : str or None
        None means classification, but labels that look like another task's raise `InputError`.
    unlabelled : str or None
        The value that means unlabelled, in addition to a blank; "" if there is none. None infers
        it, and raises `InputError` if it is ambiguous.
    model_classes : sequence of str or None
        None for training. For prediction, the saved model's classes, or () if they are unknown;
        the checks on the label distribution are then skipped.
    expects_minus_one : bool
        Whether -1 conventionally means unlabelled, as in scikit-learn, so that it is not logged.
    """

    task: str | None = None
    unlabelled: str | None = None
    model_classes: Sequence[str] | None = None
    expects_minus_one: bool = False

    @property
    def is_prediction(self) -> bool:
        """Whether the labels are read to score a saved model."""
        return self.model_classes is not None

    def build_placeholder_error(self, origin: str, label: str) -> InputError:
        """Return the error for a `label` in `origin` that may or may not be a placeholder."""
        role = "a target" if self.task == "regression" else "a class"
        return InputError(
            f"{origin} has the label {label[:40]!r}, which may be {role} or mean unlabelled; "
            f"pass {format_option('unlabelled', label[:40])}, "
            f"or {format_option('unlabelled', '')} to keep it",
            parameter="unlabelled",
            value=self.unlabelled,
        )


def find_class_placeholders(names: list[str], origin: str, options: LabelOptions) -> list[str]:
    """Return the distinct, non-blank label `names` that mean unlabelled.

    Raises `InputError`, naming `origin`, if they are ambiguous and `options.unlabelled` is None.
    """
    if options.unlabelled is not None:
        (index,) = match_values([options.unlabelled.strip()], names)
        return [names[index]] if index >= 0 else []
    if options.is_prediction:
        return _find_prediction_placeholders(names, options)
    words = [name for name in names if parse_number(name) is None]
    placeholders = [word for word in words if normalize_text(word) in MISSING_VALUES]
    sentinels = _find_class_sentinels(names)
    # Missing-value markers such as NA are unambiguous only among numeric classes.
    if len(placeholders) < len(words) or sentinels:
        suspects = sentinels + [word for word in words if normalize_text(word) in PLACEHOLDER_WORDS]
        is_single_word_among_numbers = len(words) == 1 and len(names) > 2
        if suspects or is_single_word_among_numbers:
            raise options.build_placeholder_error(origin, (suspects or words)[0])
        if near_duplicates := find_near_duplicates(words):
            raise InputError(
                f"{origin} has the labels {format_examples(near_duplicates)}, which differ only in "
                "letter case, whitespace, control characters, a full stop or Unicode form; use one "
                f"spelling, or pass {format_option('unlabelled', '')} to keep each as a class",
                parameter="unlabelled",
            )
        placeholders = []
    negative_names = [name for name in names if (parse_number(name) or 0) < 0]
    if -1 not in map(parse_number, negative_names):
        return placeholders
    if len(negative_names) > 1 or len(names) - len(placeholders) == 2:
        logger.info(
            f"{origin}: -1 is a class ({format_option('unlabelled', -1)} makes it mean unlabelled)"
        )
        return placeholders
    if not options.expects_minus_one:
        logger.info(
            f"{origin}: -1 means unlabelled ({format_option('unlabelled', '')} keeps it as a class)"
        )
    return placeholders + negative_names


def _find_class_sentinels(names: list[str]) -> list[str]:
    """Return the numeric classes other than -1 that are outliers among `names`, such as -100."""
    numbers = {name: number for name in names if (number := parse_number(name)) is not None}
    ordered = sorted(number for number in numbers.values() if number != -1)
    negative_count = sum(number < 0 for number in ordered)
    is_enumeration = len(ordered) > 2 and ordered[1] in (0, 1) and ordered[-1] <= len(ordered)

    def is_sentinel(name: str, number: float) -> bool:
        if NEGATIVE_SENTINEL_PATTERN.fullmatch(name):
            return len(names) < SMALL_CLASS_COUNT or negative_count < 3
        if POSITIVE_SENTINEL_PATTERN.fullmatch(name):
            is_outlier = len(ordered) > 2 and number > 2 * ordered[-2]
            return is_outlier or (name[0] == "9" and len(names) < SMALL_CLASS_COUNT)
        return number < -1 and is_enumeration and -1 not in numbers.values()

    return [name for name, number in numbers.items() if is_sentinel(name, number)]


def _find_prediction_placeholders(names: list[str], options: LabelOptions) -> list[str]:
    """Return the common placeholders in `names` that are not classes of the model.

    A prediction batch may be too small for inference from its label distribution.
    """
    classes = options.model_classes or ()
    has_numbers = any(parse_number(name) is not None for name in names)
    # "none" is a plausible class among words, so it needs known classes or numeric labels.
    words = MISSING_VALUES | PLACEHOLDER_WORDS if classes or has_numbers else PLACEHOLDER_WORDS
    if classes or options.task == "multi-label":
        words |= {"-1"}
    return [
        name
        for name, index in zip(names, match_values(names, classes, strict=False), strict=True)
        if index < 0
        and (normalize_text(name) in words or NEGATIVE_SENTINEL_PATTERN.fullmatch(name))
    ]


def find_target_sentinels(targets: NDArray) -> list[float]:
    """Return the values such as -1 or -9999 that are outliers or spikes in regression `targets`."""
    values, counts = np.unique(targets[~np.isnan(targets)], return_counts=True)
    is_candidate = np.isin(values, TARGET_SENTINELS)
    regular_values = values[~is_candidate]
    if not len(regular_values):
        return values.tolist()
    if len(values) > 1 and np.isin(values, (-1, 0, 1)).all():  # a signed scale
        return []
    span = np.ptp(regular_values)
    is_outlier = (values < regular_values[0] - span) | (values > regular_values[-1] + span)
    has_opposite_sign = (values < 0) & (regular_values[0] >= 0) & (counts > 1)
    is_spike = counts >= MIN_SPIKE_RATIO * counts[~is_candidate].max()
    return values[is_candidate & (is_outlier | has_opposite_sign | is_spike)].tolist()
