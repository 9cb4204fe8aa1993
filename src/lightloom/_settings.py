"""The base class of the training settings and the compression settings."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from lightloom._errors import RunError, format_validation_error, get_by_name


class BaseSettings(BaseModel):
    """Immutable, validated settings. Unknown names and non-finite numbers are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def changed(self, /, **changes: object) -> Self:
        """Return a copy with some values replaced.

        Args:
            **changes: New values by setting name. Each is converted to its field's type.

        Returns:
            The validated copy.

        Raises:
            RunError: If a name is unknown or a value is invalid.
        """
        for name in changes:
            get_by_name("setting", name, type(self).model_fields)
        try:
            return self.model_validate(self.model_dump() | changes)
        except ValidationError as error:
            raise RunError(f"bad setting {format_validation_error(error)}") from None
