"""Regular expressions. ONNX can only test a whole string against one, so a replacement compiles its own matcher.

The pattern is parsed only down to its atoms, which match one character; RegexFullMatch decides those, with RE2 as in
TensorFlow. The matcher then works from every place in the text at once, and from the end of the pattern to its start.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.text import characters, join_rows, joined, literal, split
from graphport.ir import Tensor, arange, constant, full, loop, op, where
from graphport.maths.rows import Rows, positions
from graphport.schemas.tensorflow.attributes import string_bytes

# Limits on the nesting of a pattern, and on the size of its matcher
_DEEPEST = 32
_MOST_STEPS = 20_000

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


@tf_rule("StaticRegexFullMatch")
def static_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return op.RegexFullMatch(x, pattern=string_bytes(pattern).decode())  # RE2 too takes only UTF-8


@tf_rule("RegexFullMatch")
def full_match(x: Tensor, pattern: Static[str]) -> Tensor:
    return static_full_match(x, pattern=pattern)


@tf_rule("StaticRegexReplace")
def static_replace(x: Tensor, *, pattern: str, rewrite: str, replace_global: bool) -> Tensor:
    parser = Parser(pattern)
    flat = x.reshape(-1)
    tree = parser.parse()
    template = _template(rewrite)
    if any(isinstance(part, int) and part > parser.groups for part in template):
        raise InvalidModel(f"its rewrite {rewrite!r} names a group that the pattern {pattern!r} lacks")
    delimiters = _delimiters(tree) if "\\" not in rewrite else None
    if delimiters and (replace_global or len(delimiters) == 1):
        most = None if replace_global else 1
        return join_rows(*split(flat, delimiters, keep_empty=bool(rewrite), most=most), rewrite).reshape(x.dims())
    if _size(tree) > _MOST_STEPS:
        raise Unsupported("its pattern is too large")
    groups = sorted({0, *(part for part in template if isinstance(part, int))})
    return Matcher(flat, groups).replace(tree, template, replace_global).reshape(x.dims())


@tf_rule("RegexReplace")
def replace(x: Tensor, pattern: Static[str], rewrite: Static[str], *, replace_global: bool) -> Tensor:
    return static_replace(x, pattern=pattern, rewrite=rewrite, replace_global=replace_global)


def _template(rewrite: str) -> list[str | int]:
    """Pieces of text, and the numbers of groups."""
    parts = re.findall(r"\\[0-9\\]|[^\\]+|\\", rewrite)
    if "\\" in parts:
        raise InvalidModel(f"its rewrite {rewrite!r} has a backslash that is followed by neither a digit nor another")
    return ["\\" if part == "\\\\" else int(part[1]) if part[0] == "\\" else part for part in parts]


def _delimiters(tree: Group) -> list[bytes] | None:
    """The strings that a pattern matches, if it is one literal or a plain ASCII class. Splitting is far quicker."""
    atoms = [node.pattern for node in tree.options[0] if isinstance(node, Atom)]
    if len(tree.options) > 1 or not atoms or len(atoms) < len(tree.options[0]):
        return None
    if all(re.fullmatch(_PLAIN, atom) and atom != "." for atom in atoms):
        return [string_bytes("".join(atom[-1] for atom in atoms))]
    atom, *others = atoms
    items = atoms[0][1:-1]
    if others or not atom.isascii() or "[:" in items or not re.fullmatch(rf"\[(?!\^)(?:{_PLAIN})+\]", atom):
        return None
    ranges = re.findall(rf"({_PLAIN})(?:-({_PLAIN}))?", items)
    return sorted({bytes([c]) for low, high in ranges for c in range(ord(low[-1]), ord((high or low)[-1]) + 1)})


class Parser:
    """RE2's syntax."""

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
            elif (repetition := re.fullmatch(_REPETITION, token)) and nodes and not isinstance(nodes[-1], Repeat):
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
    return Repeat(body, int(least), int(most) if most else None if comma else int(least), is_greedy)


def _leaves(token: str, flags: frozenset[str]) -> list[Node]:
    if token in ("^", "$"):
        return [Assertion(token if "m" in flags else "A" if token == "^" else "z")]
    if token in (r"\A", r"\z", r"\b", r"\B"):
        return [Assertion(token[1])]
    quoted = [f"\\x{{{ord(c):x}}}" for c in token[2:].removesuffix(r"\E")] if token.startswith(r"\Q") else [token]
    active = "".join(sorted(flags & {"i", "s"}))
    return [Atom(f"(?{active}:{atom})" if active else atom) for atom in quoted]


def _size(node: Node) -> int:
    if isinstance(node, Group):
        return len(node.options) + sum(_size(child) for option in node.options for child in option)
    return 1 + max(node.least + 1, node.most or 0) * _size(node.body) if isinstance(node, Repeat) else 1


def _can_be_empty(node: Node) -> bool:
    if isinstance(node, Group):
        return any(all(map(_can_be_empty, option)) for option in node.options)
    return node.least == 0 or _can_be_empty(node.body) if isinstance(node, Repeat) else isinstance(node, Assertion)


class Matcher:
    """Matches at every place: before each character, and at the end of each string.

    A result is a matrix with a row for each place. It holds the end and the start of each wanted group, or -1.
    The first column, the end of the whole match, says whether there is one.
    """

    def __init__(self, x: Tensor, groups: list[int]) -> None:
        self.characters, self.rows = characters(joined(x, " "))  # the space gives each string's end a place
        self.groups = groups
        self.places = arange(self.characters.dim(0))
        self.is_start = self.rows.columns.eq(0)
        self.is_end = self.rows.columns.eq(self.rows.lengths[self.rows.ids] - 1)
        self.following = where(self.is_end, self.places, self.places + 1)
        self._masks: dict[Atom | Assertion, Tensor] = {}

    def replace(self, tree: Group, template: list[str | int], everywhere: bool) -> Tensor:
        self._prepare(tree)
        found = self._match(tree, self._column(0, full([self.places.dim(0), 2 * len(self.groups)], -1, np.int64)))
        ends = found[:, 0]
        used = positions(self._apart(ends) if everywhere else (ends >= 0) & self.rows.running(ends >= 0).eq(1))
        begun, ended = (Rows.from_ids(places, self.places.dim(0)).lengths for places in (used, ends[used]))
        kept = where((op.CumSum(begun - ended, constant(0)) > 0) | self.is_end, literal(""), self.characters)
        if template:
            parts = (self._text(found[used], part) if isinstance(part, int) else part for part in template)
            kept = op.ScatterElements(kept, used, joined(*parts, kept[used]))
        return join_rows(kept, self.rows)

    def _apart(self, ends: Tensor) -> Tensor:
        """The matches that a scan from the left takes. It skips an empty one that directly follows another."""

        def double(_: Tensor, reached: Tensor, jumps: Tensor) -> Any:
            reached = op.ScatterElements(reached, jumps, reached, reduction="max")
            farther = jumps[jumps]
            return _differ(farther, jumps), [reached, farther], []

        is_long = ends > self.places
        is_reached = loop(double, [self.is_start.astype(np.int64), where(is_long, ends, self.following)])[0] > 0
        is_reached |= self.is_end
        follows = Rows.from_ids(ends[positions(is_reached & is_long)], self.places.dim(0)).lengths > 0
        return is_reached & (is_long | (ends.eq(self.places) & ~follows))

    def _text(self, found: Tensor, group: int) -> Tensor:
        end, start = (found[:, 2 * self.groups.index(group) + k] for k in (0, 1))
        spans = Rows(end - start)
        return join_rows(self.characters[spans.counting_from(start)], spans)

    def _prepare(self, node: Node) -> None:
        """Test the characters once for each atom and assertion, outside any loop."""
        if isinstance(node, Group):
            for child in (child for option in node.options for child in option):
                self._prepare(child)
        elif isinstance(node, Repeat):
            self._prepare(node.body)
        elif node not in self._masks:
            self._masks[node] = (self._is(node.pattern) if isinstance(node, Atom) else self._holds(node.kind))[:, None]

    def _is(self, atom: str) -> Tensor:
        return static_full_match(self.characters, pattern=atom) & ~self.is_end

    def _holds(self, kind: str) -> Tensor:
        if kind in "Az":
            return self.is_start if kind == "A" else self.is_end
        here = self._is(r"\w" if kind in "bB" else r"\n")
        before = here[self.places - 1]  # before a string's start comes another's end, which is no character
        if kind in "^$":
            return self.is_start | before if kind == "^" else self.is_end | here
        return here ^ before if kind == "b" else here.eq(before)

    def _match(self, node: Node, rest: Tensor) -> Tensor:
        """The result of `node` followed by what gave `rest`."""
        if isinstance(node, Atom | Assertion):
            return where(self._masks[node], rest[self.following] if isinstance(node, Atom) else rest, -1)
        if isinstance(node, Repeat):
            return self._match_repeat(node, rest)
        slot = 2 * self.groups.index(node.number) if node.number in self.groups else None
        rest = self._column(slot, rest) if slot else rest
        result = None
        for option in reversed(node.options):
            current = rest
            for child in reversed(option):
                current = self._match(child, current)
            result = current if result is None else _either(current, result)
        assert result is not None
        return result if slot is None else self._column(slot + 1, result)

    def _match_repeat(self, node: Repeat, rest: Tensor) -> Tensor:
        def once_more(after: Tensor) -> Tensor:
            longer = self._match(node.body, after)
            return _either(longer, rest) if node.is_greedy else _either(rest, longer)

        def grow(_: Tensor, current: Tensor) -> Any:
            grown = once_more(current).reshape(current.dims())
            return _differ(grown, current), [grown], []

        if node.most is None and _can_be_empty(node.body):
            raise Unsupported("its pattern repeats, without limit, something that can be empty")
        result = loop(grow, [rest])[0] if node.most is None else rest
        for _ in range((node.most or 0) - node.least):
            result = once_more(result)
        for _ in range(node.least):
            result = self._match(node.body, result)
        return result

    def _column(self, slot: int, result: Tensor) -> Tensor:
        """Note the present place in a column, unless a later repetition has."""
        is_slot = constant(np.arange(2 * len(self.groups)) == slot)
        return where(is_slot & (result < 0), self.places[:, None], result)


def _either(preferred: Tensor, other: Tensor) -> Tensor:
    return where(preferred[:, :1] >= 0, preferred, other)


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return abs(a - b).sum() > 0
