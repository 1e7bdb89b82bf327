"""The one rule for the names of classes, their order, and how a label finds its class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

from cifar_lab.data.dataset import official_name
from cifar_lab.data.file_names import plain_name
from cifar_lab.data.readers import Options
from cifar_lab.errors import CifarLabError

# What R, pandas, databases and spreadsheets write where they have no value. `Na` is an element.
_MISSING = re.compile(r"|NA|<NA>|-?(NaN|nan|NAN)|NaT|None|\\N|(?i:null|n/a|#n/?[adv]|#[\w/]+[!?])")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s,']\d{3})+")
_NUMBER = re.compile(r"[+-]?\d{1,99}(\.\d*)?([eE][+-]\d\d?)?", re.ASCII)  # 1E3 is a name


def class_names(
    places: Mapping[str, object], options: Options, are_folders: bool = False
) -> dict[str, str]:
    """The class's name for each label of one table, array or folder, given with its place.

    Names are in lower case, and a column of floats has whole numbers. Two labels become one class
    only by `data.letter_case=ignore`.
    """
    if options.rules == 2:
        return {x: plain_name(x) if are_folders else _former_name(x) for x in places}
    keeps_case = options.letter_case == "keep" or options.test_only  # the model's classes decide
    others = [label for label in places if whole_number(label) is None]
    if others and not are_folders and all(map(_IN_THOUSANDS.fullmatch, others)):
        raise CifarLabError(
            f"{places[others[0]]} has the label {others[0]}, which may be a number with a mark "
            "for thousands. Write its digits alone, or give it another name."
        )
    names, firsts = {}, dict[str, str]()
    for label, place in places.items():
        text = _as_written(label)
        first = firsts.setdefault(label_name(text if keeps_case else _look(text)), label)
        if plain_name(first) != plain_name(text):
            raise CifarLabError(
                f"{places[first]} has the label {first}, and {place} has {label}, which "
                "looks alike or is the same number. Spell them alike, or give one another name."
            )
        if _as_written(first) != text and not (keeps_case or options.letter_case):
            raise CifarLabError(
                f"The labels {first} ({places[first]}) and {label} ({place}) differ only in case. "
                "Set data.letter_case=keep for two classes, or data.letter_case=ignore for one."
            )
        text = label_name(text) if not (others or text.isdecimal()) else text
        names[label] = text if keeps_case else plain_name(text)
    return names


def listed_classes(names: Sequence[str], options: Options) -> tuple[str, ...]:
    """For data that lists its classes. Each entry is one, so `A` and `a` keep their case."""
    plain = tuple(map(plain_name, names))
    keeps_case = options.letter_case == "keep" or options.test_only or len({*plain}) < len(plain)
    return tuple(map(_as_written, names)) if keeps_case and options.rules > 2 else plain


def in_class_order(names: Collection[str]) -> tuple[str, ...]:
    """Names by their text, and numbers by their value."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if are_numbers(ordered) else ordered)


def are_numbers(names: Collection[str]) -> bool:
    return all(name.removeprefix("-").isdecimal() for name in names)


def class_numbers(
    labels: Collection[str], classes: Sequence[str], options: Options
) -> dict[str, int]:
    """For those of a data set's labels that are among its classes, in any spelling."""
    distinct = list(set(labels))
    is_strict = options.letter_case == "keep" and not options.test_only
    return {
        label: number
        for label, number in zip(distinct, match_classes(distinct, classes), strict=True)
        if number is not None
        and not (is_strict and classes[number] != label and whole_number(label) is None)
    }


def match_classes(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """The place of each name among `classes`, or None.

    A name finds itself, or else the only class that differs from it in letter case or in how a
    number is spelled: `Cat` finds `cat`, and `7` finds `007`.
    """
    if tuple(names) == tuple(classes):  # a list of classes may have a name twice
        return list(range(len(names)))
    exact = {official_name(name): number for number, name in enumerate(classes)}
    loose = [label_name(official_name(name)) for name in classes]
    counts = Counter(loose)
    alone = {name: number for number, name in enumerate(loose) if counts[name] == 1}
    written = {name: official_name(_as_written(name)) for name in set(names)}
    found = {name: alone.get(label_name(own), exact.get(own)) for name, own in written.items()}
    return [found[name] for name in names]


def is_missing(label: str) -> bool:
    return bool(_MISSING.fullmatch(label.strip()))


def label_name(cell: str) -> str:
    """What is left of a name without its letter case and the spelling of its number."""
    number = whole_number(cell)
    return plain_name(cell) if number is None else str(number)


def whole_number(cell: str) -> int | None:
    """Also as a column of floats has it: 3.0, or NumPy's 3.000e+00."""
    number = exact_number(cell)
    return None if number is None or number != int(number) else int(number)


def exact_number(text: str) -> Decimal | None:
    """A float would round 20240101000000001."""
    return Decimal(text) if _NUMBER.fullmatch(text := text.strip()) else None


def _as_written(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _look(name: str) -> str:
    """Without what tells a slip of the hand from its name: wide letters, a stop, unseen marks."""
    seen = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return " ".join(seen.rstrip(".").split()) or name


def _former_name(label: str) -> str:
    """Stored runs read a label as a float where they could, and joined the lines of a cell."""
    try:
        number = float(label)
    except ValueError:
        return plain_name(label.replace("\n", ""))
    return str(int(number)) if number.is_integer() and "_" not in label else plain_name(label)
