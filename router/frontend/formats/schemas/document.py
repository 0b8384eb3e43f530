"""A client's schema as it was written: its parts' paths, and where its references lead."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

_BASE = "https://schema.invalid/"  # only a name; nothing is ever fetched
_LONGEST_PATH = 300
_LONGEST_URI = 2048


class Unenforceable(Exception):
    """No grammar can hold a reply to one keyword. The message says why."""


class TooMuchWork(Exception):
    """The schema's unions and references multiply beyond its size."""


class Node(NamedTuple):
    """A part of the schema, with its path."""

    value: Any
    path: str  # a JSON pointer, for messages

    def child(self, key: str | int) -> "Node":
        step = str(key).replace("~", "~0").replace("/", "~1")
        return Node(self.value[key], f"{self.path}/{step}"[:_LONGEST_PATH])

    def members(self) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise Unenforceable("it is not an object")
        return {key: self.child(key) for key in self.value}

    def items(self) -> list["Node"]:
        if not isinstance(self.value, list):
            raise Unenforceable("it is not a list")
        return [self.child(index) for index in range(len(self.value))]


class Document:
    """Resolves references, and counts the work spent so that a refusal never depends on time."""

    def __init__(self, schema: dict[str, Any], work: int) -> None:
        self.root, self._work = Node(schema, "#"), work
        self._id_key = "id" if "draft-04" in str(schema.get("$schema")) else "$id"
        self._named: dict[str, Node] = {_BASE: self.root}
        self._bases: dict[int, str] = {}  # of each object with a reference
        self._index(self.root, _BASE)

    def spend(self, work: int = 1) -> None:
        self._work -= work
        if self._work < 0:
            raise TooMuchWork

    def target(self, node: Node) -> Node:
        """Finds where the node's `$ref` leads."""
        if not isinstance(reference := node.value["$ref"], str):
            raise Unenforceable("it is not a string")
        uri = _join(self._bases[id(node.value)], reference)
        resource, _, fragment = uri.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[uri]
            found = self._named[resource]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found.child(int(key) if isinstance(found.value, list) else key)
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"{reference!r:.80} is not in this schema") from None
        return found

    def _index(self, node: Node, base: str) -> None:
        if isinstance(value := node.value, dict):
            own = value.get(self._id_key)
            if isinstance(own, str) and len(base) + len(own) <= _LONGEST_URI:
                self._named.setdefault((uri := _join(base, own)).removesuffix("#"), node)
                base = uri.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._named.setdefault(f"{base}#{anchor}", node)
            if "$ref" in value:
                self._bases[id(value)] = base
        for child in _containers_in(node):
            self._index(child, base)


def _containers_in(node: Node) -> Iterator[Node]:
    pairs = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
    return (node.child(key) for key, value in pairs if isinstance(value, dict | list))


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop a base such as urn:a
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
