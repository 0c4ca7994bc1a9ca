"""The base of everything that a recipe can set."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath
from turnout.base.storage import any_path, is_url

Auto = Literal["auto"]


class Options(BaseModel):
    """Typed, immutable settings. A field's docstring is its description in help, docs and the schema."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed_by_people(cls, value: Any, info: ValidationInfo) -> Any:
        """Let a fixed choice ignore case, and keep `true` from passing for the number 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        types = _alternatives(annotation)
        if isinstance(value, bool) and bool not in types and (int in types or float in types):
            raise ValueError("expected a number, not true or false")
        if isinstance(value, str) and value.lower() in types:
            return value.lower()
        return value


def _alternatives(annotation: Any) -> list[Any]:
    """The types and literal values that a possibly nested union admits."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        arguments = arguments[:1]
    return [leaf for argument in arguments for leaf in _alternatives(argument)] or [annotation]


class Text(str):
    """A string from a recipe, which remembers the folder that a path in it would be relative to."""

    folder: Path


def locate(value: str | Path) -> Path:
    """The absolute path that a recipe's value names."""
    folder = value.folder if isinstance(value, Text) else Path()
    return (folder / any_path(value)).resolve()


def _path(value: Any) -> Any:
    if value == "":
        raise ValueError("expected a path, not an empty string")
    try:
        return locate(value) if isinstance(value, str | Path) else value
    except UserError as error:
        # Validation adds the key, and where it was written, to this kind of error only.
        raise ValueError(str(error)) from error


def _path_or_name(value: Any) -> Any:
    named = value and isinstance(value, str | Path)
    return str(path) if named and (is_url(path := _path(value)) or path.exists()) else value


def _located(value: Any, as_local: ValidatorFunctionWrapHandler) -> Any:
    return path if isinstance(path := _path(value), RemotePath) else as_local(path)


RecipePath = Annotated[Path, WrapValidator(_located)]
"""A URL, or a path relative to the file that gives it, or to the working folder when an override does."""

PathOrName = Annotated[str, BeforeValidator(_path_or_name)]
"""An absolute path if the value names something on disk, and otherwise the name as it was typed."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value or ()


Patterns = Annotated[tuple[Annotated[str, Field(min_length=1, max_length=256)], ...], BeforeValidator(_listed)]
"""Shell-style patterns of dotted names. One may be written without brackets."""

_Item = TypeVar("_Item")
OneOrMore = Annotated[tuple[_Item, ...], Field(min_length=1), BeforeValidator(_listed)]
"""A list that is not empty. One item may be written without brackets."""
