"""Parses RE2's syntax, but only down to the atoms, each of which matches one character."""

from __future__ import annotations

import re
from dataclasses import dataclass

from graphport.errors import InvalidModel, Unsupported
from graphport.maths.text.strings import encoded

_DEEPEST = 32  # nested groups

_TOKEN = r"""(?sx)
        \\Q.*?(?:\\E|\Z)
      | \\(?:[pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)
      | \[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]
      | \((?:\?P?<\w+>|\?[imsU]*(?:-[imsU]+)?[:)])?
      | (?:[*+?]|\{\d{1,4}(?:,\d{0,4})?\})\??
      | ."""
_REPETITION = r"(?:([*+?])|\{(\d+)(,?)(\d*)\})(\??)"
_PLAIN = r"\\[ -/:-@\[-`{-~]|[^\\]"  # a character that stands for itself


@dataclass(frozen=True)
class Atom:
    pattern: str


@dataclass(frozen=True)
class Assertion:
    kind: str  # the escape's letter, or ^ or $ for the ends of a line


@dataclass(frozen=True)
class Group:
    options: list[list[Node]]
    number: int | None = None


@dataclass(frozen=True)
class Repeat:
    body: Node
    least: int
    most: int | None
    is_greedy: bool


Node = Atom | Assertion | Group | Repeat


def parse_rewrite(rewrite: str) -> list[str | int]:
    """Pieces of text, and the numbers of groups."""
    template: list[str | int] = []
    for part in re.findall(r"\\[0-9\\]|[^\\]+|\\", rewrite):
        if part == "\\":
            raise InvalidModel(f"its rewrite {rewrite!r} has a backslash that no digit or backslash follows")
        if part == "\\\\":
            template.append("\\")
        elif part.startswith("\\"):
            template.append(int(part[1]))
        else:
            template.append(part)
    return template


def delimiters_of(tree: Group) -> list[bytes] | None:
    """The strings that a pattern matches, if it is one literal or a plain ASCII class."""
    atoms = [node.pattern for node in tree.options[0] if isinstance(node, Atom)]
    if len(tree.options) > 1 or not atoms or len(atoms) < len(tree.options[0]):
        return None
    if all(re.fullmatch(_PLAIN, atom) and atom != "." for atom in atoms):
        return [encoded("".join(atom[-1] for atom in atoms))]
    return _class_members(atoms[0]) if len(atoms) == 1 else None


def _class_members(atom: str) -> list[bytes] | None:
    items = atom[1:-1]
    if not atom.isascii() or "[:" in items or not re.fullmatch(rf"\[(?!\^)(?:{_PLAIN})+\]", atom):
        return None
    codes: set[int] = set()
    for low, high in re.findall(rf"({_PLAIN})(?:-({_PLAIN}))?", items):
        last = high or low
        codes.update(range(ord(low[-1]), ord(last[-1]) + 1))
    return [bytes([code]) for code in sorted(codes)]


class Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.groups = 0
        self._tokens = iter(re.findall(_TOKEN, pattern))

    def parse(self, flags: frozenset[str] = frozenset(), number: int | None = 0, depth: int = 0) -> Group:
        """Up to the closing parenthesis, or at depth 0 to the end."""
        if depth > _DEEPEST:
            raise Unsupported(f"its pattern nests more than {_DEEPEST} groups")
        options: list[list[Node]] = [[]]
        for token in self._tokens:
            nodes = options[-1]
            repetition = re.fullmatch(_REPETITION, token)
            if token == ")" and depth:
                return Group(options, number)
            if token == "|":
                options.append([])
            elif token.startswith("(?") and token[-1] == ")":
                flags = _changed(flags, token)
            elif token.startswith("(?") and token[-1] == ":":
                nodes.append(self.parse(_changed(flags, token), None, depth + 1))
            elif token.startswith("("):
                self.groups += 1
                nodes.append(self.parse(flags, self.groups, depth + 1))
            elif repetition and nodes and not isinstance(nodes[-1], Repeat):
                nodes.append(_repeat(nodes.pop(), repetition, flags))
            elif repetition or token in (")", "[", "\\", r"\C") or re.fullmatch(r"\\[1-9]", token):
                raise Unsupported(f"its pattern {self.pattern!r} cannot have {token!r} where it stands")
            else:
                nodes += _leaves(token, flags)
        if depth:
            raise InvalidModel(f"its pattern {self.pattern!r} lacks a closing parenthesis")
        return Group(options, number)


def _changed(flags: frozenset[str], token: str) -> frozenset[str]:
    added, _, removed = token[2:-1].partition("-")
    return flags.union(added).difference(removed)


def _repeat(body: Node, repetition: re.Match[str], flags: frozenset[str]) -> Repeat:
    sign, least, comma, most, lazy = repetition.groups()
    is_greedy = bool(lazy) == ("U" in flags)
    if sign:
        return Repeat(body, int(sign == "+"), 1 if sign == "?" else None, is_greedy)
    if not comma:
        return Repeat(body, int(least), int(least), is_greedy)
    return Repeat(body, int(least), int(most) if most else None, is_greedy)


def _leaves(token: str, flags: frozenset[str]) -> list[Node]:
    if token in ("^", "$"):
        of_text = {"^": "A", "$": "z"}[token]
        return [Assertion(token if "m" in flags else of_text)]
    if token in (r"\A", r"\z", r"\b", r"\B"):
        return [Assertion(token[1])]
    atoms = [token]
    if token.startswith(r"\Q"):
        atoms = [f"\\x{{{ord(quoted):x}}}" for quoted in token[2:].removesuffix(r"\E")]
    active = "".join(sorted(flags & {"i", "s"}))
    return [Atom(f"(?{active}:{atom})" if active else atom) for atom in atoms]


def children(node: Node) -> list[Node]:
    if isinstance(node, Group):
        return [child for option in node.options for child in option]
    return [node.body] if isinstance(node, Repeat) else []


def unrolled_size(node: Node) -> int:
    """The number of steps in a matcher, once counted repetitions are written out."""
    if isinstance(node, Group):
        return len(node.options) + sum(map(unrolled_size, children(node)))
    if isinstance(node, Repeat):
        return 1 + max(node.least + 1, node.most or 0) * unrolled_size(node.body)
    return 1


def can_be_empty(node: Node) -> bool:
    if isinstance(node, Group):
        return any(all(map(can_be_empty, option)) for option in node.options)
    if isinstance(node, Repeat):
        return node.least == 0 or can_be_empty(node.body)
    return isinstance(node, Assertion)
