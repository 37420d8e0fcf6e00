"""Which of a file's structures, segments or mask values are nodules, and the class of each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from lungdet.errors import LungdetError
from lungdet.labels.common import Annotation, Content, LabelOptions, listed
from lungdet.labels.tables.reading import plain
from lungdet.labels.words import meaning, words


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whatever the letter case, spaces and punctuation. `*` and `?` are wildcards."""
    wanted = "".join(part if part in "*?" else plain(part) for part in re.split(r"([*?])", pattern))
    return any(fnmatchcase(plain(name), wanted) for name in names)


def may_be_chosen(name: str, options: LabelOptions) -> bool:
    """False for a structure that is sure to be left out, and so need not be looked at closely."""
    if options.structures:
        return _structure_named((name,), options) is not None or meaning(name) == "negative"
    return meaning(name) != "anatomy" or _class_named((name,), options) is not None


def all_names(content: Content) -> list[tuple[str, ...]]:
    """The names of each structure and each annotation, with repeats."""
    return [*content.names, *(annotation.names for annotation in content.annotations if annotation.names)]


def chosen(contents: Sequence[tuple[str, Content]], options: LabelOptions) -> tuple[list[list[Annotation]], set[str]]:
    """For each of a scan's files, the annotations that count, with their classes; and the names that were left out.

    Each file comes with its name for messages. Raises LungdetError where the user must choose.
    """
    _require_choice(contents, options)
    kept, left_out = [], set()
    for where, content in contents:
        own = []
        for annotation in content.annotations:
            if annotation.role == "rejected":
                continue
            if annotation.role != "nodule":
                own.append(annotation)
            elif _is_negative(annotation, options):
                own.append(replace(annotation, role="excluded"))
            elif not _is_wanted(annotation.names, content, options):
                left_out.add(annotation.names[0])
            elif annotation.problem:
                raise LungdetError(annotation.problem)
            elif annotation.is_speck:
                own.append(replace(annotation, role="excluded"))
            else:
                own.append(replace(annotation, label=_class_of(annotation, where, options)))
        kept.append(own)
    return kept, left_out


def _class_named(names: Sequence[str], options: LabelOptions) -> int | None:
    """The class that a name begins with, as "solid 2: 6 mm" does with solid. The longest wins."""
    classes = options.classes or ()
    for name in names:
        if exact := [index for index, other in enumerate(classes) if plain(other) == plain(name)]:
            return exact[0]
        fits = [(len(own), i) for i, own in enumerate(map(words, classes)) if own and words(name)[: len(own)] == own]
        if fits:
            return max(fits)[1]
    return None


def _structure_named(names: Sequence[str], options: LabelOptions) -> int | None:
    return next((index for index, pattern in enumerate(options.structures or ()) if matches(pattern, names)), None)


def _is_negative(annotation: Annotation, options: LabelOptions) -> bool:
    """Whether its name says that it is no nodule, and the user has not asked for just that name."""
    asked = (*(options.structures or ()), *(options.classes or ()))
    return meaning(*annotation.names) == "negative" and plain(annotation.names[0]) not in map(plain, asked)


def _is_wanted(names: Sequence[str], content: Content, options: LabelOptions) -> bool:
    if not names:
        return True
    if options.structures:
        # A plain mask has only numbers, so a choice by name says nothing about it.
        by_number = content.naming == "values" and all(map(str.isdigit, names))
        if by_number and not any(pattern.strip().isdigit() for pattern in options.structures):
            return True
        return _structure_named(names, options) is not None
    if content.naming == "notes" or (options.has_classes and _class_named(names, options) is not None):
        return True
    return content.naming != "structures" and meaning(*names) != "anatomy"


def _require_choice(contents: Sequence[tuple[str, Content]], options: LabelOptions) -> None:
    """A scan must not become healthy because its nodule has an unexpected name, nor an organ become a nodule."""
    any_wanted = any(_is_wanted(names, content, options) for _, content in contents for names in all_names(content))
    structures = [names for _, content in contents if content.naming != "notes" for names in all_names(content)]
    in_scan = {meaning(*names) for names in structures if _class_named(names, options) is None}
    for where, content in contents:
        names = all_names(content)
        shown = names if content.naming == "notes" else structures
        has = listed(list(dict.fromkeys(repr(own[0]) for own in shown)), 40) or "none with a contour"
        meanings = {meaning(*own) for own in names if _class_named(own, options) is None}
        if options.structures:
            may_hold_one = content.naming == "structures" or (content.naming != "values" and meanings - {"anatomy"})
            if may_hold_one and not any_wanted:
                raise LungdetError(
                    f"{where} has no structure named {' or '.join(options.structures)}. It has: {has}. "
                    "Add the right name to --structures, where * is a wildcard."
                )
        elif (
            (content.naming == "structures" and not any(_is_wanted(own, content, options) for own in names))
            # Beside a nodule or an organ, a name that is not known may well be another organ.
            or (content.naming != "notes" and "unknown" in meanings and in_scan & {"nodule", "anatomy"})
            or (names and not any_wanted)
        ):
            if len(contents) > 1:
                where += ", with the scan's other label files,"
            raise LungdetError(f"{where} has these structures: {has}. Say which are nodules with --structures a,b.")


def _class_of(annotation: Annotation, where: str, options: LabelOptions) -> int:
    classes, structures = options.classes or (), options.structures or ()
    structure = _structure_named(annotation.names, options)
    if not options.has_classes:
        return (annotation.label or 0) if structure is None else 0
    if (named := _class_named(annotation.names, options)) is not None:
        return named
    if structure is not None and len(structures) == len(classes):
        return structure
    if annotation.label is not None:
        return annotation.label
    if annotation.value is not None and 1 <= annotation.value <= len(classes):
        return annotation.value - 1
    if annotation.value is None and meaning(*annotation.names[:1]) == "generic":
        return 0
    what = f"the value {annotation.value}" if annotation.value is not None else repr(annotation.names[0])
    raise LungdetError(
        f"{where} has {what}, which is none of the classes {', '.join(classes)}. Name each label after its class, "
        "or give masks the values from 1 in that order, or choose with --structures."
    )
