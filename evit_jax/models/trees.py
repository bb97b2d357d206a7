"""A model's nested collections, and the same arrays under names such as `params/norm/scale`."""

from collections.abc import Mapping
from typing import Any

Variables = dict[str, Any]


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Variables:
    flat: Variables = {}
    for name, value in tree.items():
        flat |= flattened(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def nested(flat: Mapping[str, Any]) -> Variables:
    tree: Variables = {}
    for path, value in flat.items():
        branch, (*parents, name) = tree, path.split("/")
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree
