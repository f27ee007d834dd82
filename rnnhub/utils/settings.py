"""Typed settings that report an unknown key or an invalid value in a one-line error."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from rnnhub.utils.errors import RnnhubError, make_unknown_name_error


class Settings(pydantic.BaseModel):
    """The immutable base class of every config and recipe section. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate `values`. Error messages name a key as `section.key`, as on the command line."""
        prefix = f"{section}." if section else ""
        for key in values.keys() - cls.model_fields.keys():
            # The shared prefix would inflate every similarity score, so keys are compared without it.
            nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1)
            raise make_unknown_name_error(
                "setting", f"{prefix}{key}", [prefix + name for name in nearest or cls.model_fields]
            )
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            reason = details["msg"].removeprefix("Value error, ")
            if not details["loc"]:
                raise RnnhubError(f"Bad {section or 'model'} settings: {reason}.") from None
            key = f"{prefix}{details['loc'][0]}"
            if details["type"] == "missing":
                raise RnnhubError(f"The setting {key} is required.") from None
            raise RnnhubError(f"Bad value {details['input']!r} for {key}: {reason}.") from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.parse({**self.model_dump(), **changes})
