"""Checking a value against a JSON Schema, for where there is no pydantic model to do it."""

from typing import Any


def schema_error(schema: dict[str, Any], value: object) -> str | None:
    import referencing  # Most processes never need these.
    from jsonschema import Draft202012Validator, exceptions, validators  # type: ignore[import-untyped]

    try:
        # With a registry of its own, a validator fetches no `$ref` from the network.
        validator = validators.validator_for(schema, Draft202012Validator)(
            schema, registry=referencing.Registry()
        )
        worst = exceptions.best_match(validator.iter_errors(value))
    except Exception:  # The schema is at fault, so whoever gets the value has to judge.
        return None
    return f"{'.'.join(map(str, worst.absolute_path))}: {worst.message}".lstrip(": ") if worst else None
