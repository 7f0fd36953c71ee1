"""Joins a black box's labels to the user's classes, by name."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from bbda.errors import InputError
from bbda.files.class_files import read_class_map, read_classes
from bbda.names import ClassIndex, keep_apart, some_of, spelling_key, suggestion
from bbda.settings.querying import QuerySettings
from bbda.sources.reading.scores import ID_SEPARATOR

logger = logging.getLogger(__name__)

DROPPED = -1
_HINTS_SHOWN = 30
_MOST_COMPARISONS = 2_000_000
_INDEX_AS_NAME = re.compile(r"(?:LABEL_)?(\d+)")


class ClassAssignment(NamedTuple):
    classes: tuple[str, ...]
    class_of_label: np.ndarray
    """(labels,) index into `classes`, or DROPPED."""


@dataclass(frozen=True)
class Vocabulary:
    """What the user said about classes: `--classes` and `--class-map`, either of them empty."""

    listed: list[str]
    mapping: dict[str, str]
    name_of_id: dict[str, str] = field(default_factory=dict)
    """The listed classes by the ids that their file states, or else by their positions."""

    @classmethod
    def from_settings(cls, settings: QuerySettings) -> "Vocabulary":
        mapping = read_class_map(settings.class_map) if settings.class_map else {}
        classes = read_classes(settings.classes)
        return cls(list(classes.names), mapping, classes.by_id)

    def opposite_of(self, label: str) -> str | None:
        """If `--classes` are two and `label` is one of them, the other."""
        found = ClassIndex(self.listed).candidates(self.mapping.get(label, label))
        return self.listed[1 - found[0]] if len(self.listed) == 2 and len(found) == 1 else None

    def needs_map(self, labels: Sequence[str], is_whole: bool) -> bool:
        """Whether `--classes` are other things than the black box's labels, with no map to join
        them. If most classes are labels, the list only restricts the answers.
        """
        if self.mapping or not self.listed:
            return False
        names, _ = self.names(labels, is_whole)
        index = ClassIndex(self.listed)
        matches = {name: index.candidates(name) for name in names}
        reached = {position for found in matches.values() for position in found}
        others = [name for name, found in matches.items() if not found]
        if 2 * len(reached) > len(self.listed) or len(others) < 2:
            return False
        missing = (name for position, name in enumerate(self.listed) if position not in reached)
        is_mistyped = len(names) <= 2 * len(self.listed) and any(
            suggestion(name, others, cutoff=0.8) for name in missing
        )
        return not is_mistyped

    def assign(self, labels: Sequence[str], is_whole: bool) -> ClassAssignment:
        """Find each label's class. `is_whole` says that the black box has no other labels."""
        names, named_by_list = self.names(labels, is_whole)
        targets = list(
            {spelling_key(name): name for name in sorted(self.mapping.values())}.values()
        )
        listed = ClassIndex(self.listed)
        list_is_the_apis = named_by_list or not any(map(listed.candidates, targets))
        classes = targets if targets and list_is_the_apis else self.listed or names
        classes = sorted(classes, key=natural_order)

        mapped = list(self.mapping.values())
        index, mapped_labels = ClassIndex(classes), ClassIndex(list(self.mapping))
        key_counts = Counter(map(spelling_key, names))
        spellings = {name: key_counts[spelling_key(name)] for name in names}
        as_written = {*classes, *self.mapping}
        class_of_label = np.full(len(names), DROPPED, np.int32)
        used_rows: set[int] = set()
        for position, name in enumerate(names):
            rows = mapped_labels.candidates(name)
            used_rows.update(rows)
            found = index.candidates(mapped[rows[0]] if rows else name)
            if len(found) > 1 or len({mapped[row] for row in rows}) > 1:
                raise InputError(f"The label {name!r} fits several of your classes. Spell it so.")
            # Full answers with both "cardigan" and "Cardigan" mean two classes by them.
            if found and not (is_whole and spellings[name] > 1 and name not in as_written):
                class_of_label[position] = found[0]
        if not is_whole and (twins := [name for name in names if spellings[name] > 1]):
            logger.warning(
                f"The labels {some_of(sorted(twins, key=spelling_key))} differ only in spelling. "
                "Unless --classes or --class-map joins them, they are separate classes."
            )
        unused = [label for row, label in enumerate(self.mapping) if row not in used_rows]
        dropped = [names[position] for position in np.flatnonzero(class_of_label == DROPPED)]
        _report_unused_rows(unused, dropped, is_whole)
        self._check_reached(classes, class_of_label, names, is_whole)
        return ClassAssignment(tuple(classes), class_of_label)

    def names(self, labels: Sequence[str], is_whole: bool) -> tuple[list[str], bool]:
        """A distinct name for each label, and whether `--classes` gave them, by position."""
        parts = [label.partition(ID_SEPARATOR)[::2] for label in labels]
        order = sorted(range(len(parts)), key=lambda at: natural_order(parts[at][1]))
        in_order = keep_apart(parts[at][0] or parts[at][1] for at in order)
        names = [name for _, name in sorted(zip(order, in_order, strict=True))]
        if self._lists_the_positions(parts):
            return [self.listed[int(position)] for _, position in parts], True
        ids = [name.removeprefix("LABEL_") for name in names]
        is_vector = is_whole and not any(name for name, _ in parts)
        is_named_already = not set(names).isdisjoint([*self.listed, *self.mapping])
        is_short = is_whole and len(names) != len(self.listed) and all(map(str.isdecimal, ids))
        if not (is_vector or is_named_already or is_short) and set(ids) <= self.name_of_id.keys():
            return [self.name_of_id[identifier] for identifier in ids], True

        indices = [int(match[1]) for match in map(_INDEX_AS_NAME.fullmatch, names) if match]
        if not self.listed or len(indices) < len(names):
            return names, False
        if is_named_already and not (is_vector and len(indices) == len(self.listed)):
            return names, False
        if max(indices) >= len(self.listed) or (is_whole and len(indices) != len(self.listed)):
            raise InputError(
                f"The black box numbers {'' if is_whole else 'at least '}{max(indices) + 1} "
                f"classes from 0, but --classes names {len(self.listed)}. List them all in the "
                "model's order, and restrict them with --class-map."
            )
        return [self.listed[index] for index in indices], True

    def _lists_the_positions(self, parts: list[tuple[str, str]]) -> bool:
        """Whether the black box named some positions of its vector, as `--classes` names them."""
        listed = {str(position): spelling_key(name) for position, name in enumerate(self.listed)}
        named = [(name, position) for name, position in parts if name]
        if not 0 < len(named) < len(parts) or {position for _, position in parts} != set(listed):
            return False
        return all(spelling_key(name) == listed[position] for name, position in named)

    def _check_reached(
        self, classes: list[str], class_of_label: np.ndarray, names: list[str], is_whole: bool
    ) -> None:
        reached = set(class_of_label.tolist())
        missing = [name for position, name in enumerate(classes) if position not in reached]
        dropped = [names[position] for position in np.flatnonzero(class_of_label == DROPPED)]
        if missing:
            label = next((key for key, name in self.mapping.items() if name == missing[0]), None)
            hint = suggestion(label or missing[0], dropped, cutoff=0.8)
            problem = f"No answer names {some_of(missing)}.{hint}"
            if len(missing) == len(classes) or (is_whole and hint):
                raise InputError(
                    f"{problem} The black box's labels are {some_of(sorted(names))}. "
                    "Correct --classes, or translate labels with --class-map."
                )
            logger.warning(problem)
        if dropped:
            logger.info("Left out %d labels that are none of your classes.", len(dropped))


def _report_unused_rows(unused: list[str], dropped: list[str], is_whole: bool) -> None:
    """Warn of the class map's rows that match no label, each with the label it may mean."""
    # "tabby" most likely means ImageNet's "tabby, tabby cat".
    by_synonym = {spelling_key(part): name for name in dropped for part in name.split(",")}
    is_quick = len(unused) * len(by_synonym) <= _MOST_COMPARISONS
    hints = []
    for label in unused:
        keys = [key for key in map(spelling_key, label.split(",")) if key in by_synonym]
        if not keys and is_quick:
            keys = get_close_matches(spelling_key(label), by_synonym, n=1, cutoff=0.85)
        hints += [f"{label!r} may mean {by_synonym[key]!r}" for key in keys[:1]]
    if unused:
        # A top-k answer shows only some labels, so a row may be right and still match none.
        where = "of the black box's labels" if is_whole else "label in these answers"
        rest = len(hints) - _HINTS_SHOWN
        listing = "; ".join(hints[:_HINTS_SHOWN]) + (f"; and {rest:,} more" if rest > 0 else "")
        logger.warning(
            f"{len(unused):,} rows of --class-map match {'none' if is_whole else 'no'} {where}: "
            f"{some_of(unused)}." + (f" Check their spelling: {listing}." if hints else "")
        )


def natural_order(name: str) -> tuple[list[tuple[str, int, str]], str]:
    """A sort key under which 2 comes before 10."""
    runs = re.findall(r"(\D*)(\d*)", name)
    return [(text, len(number), number) for text, number in runs], name
