"""The kinds of value and of section that the schema is made of."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
)

from cifar_lab.files import user_path

Count = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
NonNegative = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Portion = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, StringConstraints(min_length=1)]
File = Annotated[Text, AfterValidator(lambda path: str(user_path(path).absolute()))]
"""With its whole path, a saved config works from any folder."""
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Spelled = BeforeValidator(lambda value: str(value) if type(value) is int else value)


def as_timedelta(duration: Any) -> timedelta:
    """Lightning's two forms: DD:HH:MM:SS, whose days may be left out, and {"hours": 2}."""
    if isinstance(duration, str) and re.fullmatch(r"(\d{1,4}:){2,3}\d{1,4}", duration):
        parts = reversed(duration.split(":"))
        units = ("seconds", "minutes", "hours", "days")
        return timedelta(**dict(zip(units, map(int, parts), strict=False)))
    try:
        return timedelta(**duration)
    except (TypeError, OverflowError):
        raise ValueError("a time in quotes, such as '00:12:30:00' for DD:HH:MM:SS") from None


def _spell_duration(duration: Any) -> str:
    time = as_timedelta(duration)
    minutes, seconds = divmod(time.seconds, 60)
    if not 0 <= time.days <= 9999:
        raise ValueError("a time from 0 to 9,999 days")
    return f"{time.days:02}:{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


Duration = Annotated[str, BeforeValidator(_spell_duration)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Component(Section):
    """Something that a `_target_` builds. The keys that are not fields are its arguments."""

    model_config = Section.model_config | ConfigDict(extra="allow", serialize_by_alias=True)

    target: Text = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def node(self) -> dict[str, Any]:
        """As Hydra's `instantiate` takes it."""
        return {"_target_": self.target, **self.arguments}


def _tag_of(section: Any) -> str:
    has_target = isinstance(section, Mapping) and "_target_" in section
    return UNION_TAGS[has_target or isinstance(section, Component)]


# A section with a `_target_` has a model of its own, so that no default of a built-in choice can
# be taken for an argument, and built-in choices are saved as they always were.
UNION_TAGS = ("<stock>", "<own>")
_Section = TypeVar("_Section")
StockChoice = Annotated[_Section, Tag(UNION_TAGS[0])]
OwnChoice = Annotated[_Section, Tag(UNION_TAGS[1])]
ByTarget = Discriminator(_tag_of)
