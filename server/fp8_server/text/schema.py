"""The base of all that is read from a user's JSON."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

Item = TypeVar("Item")
# Without this, a million wrong elements would make a million error objects.
Items = Annotated[list[Item], Field(fail_fast=True)]


class Schema(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data
