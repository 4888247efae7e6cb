"""A user's JSON schema, and what keeps an answer from fitting it."""

from typing import Any

import jsonschema_rs

from ..recipe import RecipeError


class JsonSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        try:
            # Offline, or a `$ref` would have it read any file or address.
            self._validator = jsonschema_rs.validator_for(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = str(error).partition("\n")[0][:300]
            problem = f"This is no usable JSON schema: {cause}. Correct it, with every `$ref` inside it."
            raise RecipeError({"json_schema": problem}) from None

    def problem_with(self, value: Any) -> str | None:
        try:
            self._validator.validate(value)
        except ValueError as error:
            return str(error).partition("\n")[0]
        return None
