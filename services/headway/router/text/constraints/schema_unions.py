"""Makes tagged unions enforceable. llguidance takes a `oneOf` only if it can prove that no value
fits two branches, and its proof stops at a `$ref`, which is how Pydantic writes each branch."""

from collections import Counter
from typing import Any

from headway.router.text.schema_walk import (
    Schema,
    listed,
    members,
    properties_of,
    resolve,
    subschemas,
)

MAX_STEPS = 100_000  # Branches, required names and tags that are read for one schema.


def rewrite_tagged_unions(root: Schema) -> None:
    """Renames to `anyOf`, in place, each `oneOf` whose branches are told apart by one property."""
    parts = [part for _, part in subschemas(root)]
    if any("$id" in part or "id" in part for part in parts[1:]):
        return  # Below it, a reference is no longer relative to the root.
    if any("/oneOf" in str(part.get("$ref")) for part in parts):
        return  # It would dangle.
    steps = 0
    for part in parts:
        if "oneOf" not in part or "anyOf" in part:
            continue
        branches = []
        for branch in listed(part["oneOf"]):
            if isinstance(branch, dict) and "$ref" in branch:
                branch = resolve(root, branch["$ref"])
            tags, cost = _tags(branch)
            branches.append(tags)
            steps += cost
            if steps > MAX_STEPS:
                return
        if _told_apart(branches):
            part["anyOf"] = part.pop("oneOf")


def _tags(branch: Any) -> tuple[dict[str, set[str]], int]:
    """An object's required properties that are held to listed strings, and the steps taken."""
    if not isinstance(branch, dict) or branch.get("type") != "object":
        return {}, 1
    tags = {}
    steps = 1
    for name in listed(branch.get("required")):
        schema = properties_of(branch).get(str(name))
        values = members(schema) if isinstance(schema, dict) else []
        if values and all(isinstance(value, str) for value in values):
            tags[str(name)] = set(values)
        steps += 1 + len(values)
        if steps > MAX_STEPS:
            break
    return tags, steps


def _told_apart(branches: list[dict[str, set[str]]]) -> bool:
    names = Counter(name for tags in branches for name in tags)
    for name in (name for name, count in names.items() if count == len(branches)):
        values = [value for tags in branches for value in tags[name]]
        if len(set(values)) == len(values):
            return True
    return False
