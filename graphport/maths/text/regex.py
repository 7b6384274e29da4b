"""Regular expressions. ONNX can only test a whole string against one, so a replacement compiles its own matcher.

RegexFullMatch decides the pattern's atoms, with RE2. The matcher then works from every place in the text at once, and
from the end of the pattern to its start.
"""

from __future__ import annotations

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Iteration, Tensor, arange, constant, full, loop, op, where
from graphport.ir.own import own_op
from graphport.maths.rows import Rows, positions
from graphport.maths.text import regex_syntax as syntax
from graphport.maths.text.regex_syntax import Assertion, Atom, Group, Node, Repeat
from graphport.maths.text.spelling import characters
from graphport.maths.text.strings import encoded, join_rows, joined, literal, split

_MOST_STEPS = 20_000  # of a matcher


def full_match(x: Tensor, pattern: str) -> Tensor:
    return op.RegexFullMatch(x, pattern=encoded(pattern).decode())  # RE2 too takes only UTF-8


def replace(x: Tensor, pattern: str, rewrite: str, everywhere: bool = True) -> Tensor:
    """In `rewrite`, a backslash and a digit stand for what that group matched."""
    return regex_replace(x, pattern=pattern, rewrite=rewrite, replace_global=everywhere)


@own_op(tensorflow="StaticRegexReplace")
def regex_replace(x: Tensor, *, pattern: str, rewrite: str, replace_global: bool = True) -> Tensor:
    """Each string with its matches of an RE2 pattern replaced, or only its first."""
    parser = syntax.Parser(pattern)
    flat = x.reshape(-1)
    tree = parser.parse()
    template = syntax.parse_rewrite(rewrite)
    groups = sorted({0, *(part for part in template if isinstance(part, int))})
    if groups[-1] > parser.groups:
        raise InvalidModel(f"its rewrite {rewrite!r} names a group that the pattern {pattern!r} lacks")
    delimiters = syntax.delimiters_of(tree)
    if delimiters and "\\" not in rewrite and (replace_global or len(delimiters) == 1):  # splitting is far quicker
        pieces, rows = split(flat, delimiters, keep_empty=bool(rewrite), most=None if replace_global else 1)
        return join_rows(pieces, rows, rewrite).reshape(x.dims())
    if syntax.unrolled_size(tree) > _MOST_STEPS:
        raise Unsupported("its pattern is too large")
    return Matcher(flat, groups).replace(tree, template, replace_global).reshape(x.dims())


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
        count = self.places.dim(0)
        nothing = full([count, 2 * len(self.groups)], -1, np.int64)
        found = self._match(tree, self._column(0, nothing))
        ends = found[:, 0]
        used = positions(self._apart(ends) if everywhere else self._first(ends))
        begun = Rows.from_ids(used, count).lengths
        ended = Rows.from_ids(ends[used], count).lengths
        is_matched = op.CumSum(begun - ended, constant(0)) > 0
        kept = where(is_matched | self.is_end, literal(""), self.characters)
        if template:
            parts = (self._text(found[used], part) if isinstance(part, int) else part for part in template)
            kept = op.ScatterElements(kept, used, joined(*parts, kept[used]))
        return join_rows(kept, self.rows)

    def _first(self, ends: Tensor) -> Tensor:
        """The leftmost match in each string."""
        has_match = ends >= 0
        return has_match & self.rows.running(has_match).eq(1)

    def _apart(self, ends: Tensor) -> Tensor:
        """The matches that a scan from the left takes. It skips an empty one that directly follows another."""

        def double(_: Tensor, reached: Tensor, jumps: Tensor) -> Iteration:
            reached = op.ScatterElements(reached, jumps, reached, reduction="max")
            farther = jumps[jumps]
            return _differ(farther, jumps), [reached, farther], []

        is_long = ends > self.places
        reached, _ = loop(double, [self.is_start.astype(np.int64), where(is_long, ends, self.following)])
        is_reached = (reached > 0) | self.is_end
        follows = Rows.from_ids(ends[positions(is_reached & is_long)], self.places.dim(0)).lengths > 0
        return is_reached & (is_long | (ends.eq(self.places) & ~follows))

    def _text(self, found: Tensor, group: int) -> Tensor:
        column = 2 * self.groups.index(group)
        end = found[:, column]
        start = found[:, column + 1]
        spans = Rows(end - start)
        return join_rows(self.characters[spans.counting_from(start)], spans)

    def _prepare(self, node: Node) -> None:
        """Test the characters once for each atom and assertion, outside any loop."""
        for child in syntax.children(node):
            self._prepare(child)
        if isinstance(node, Atom | Assertion) and node not in self._masks:
            mask = self._is(node.pattern) if isinstance(node, Atom) else self._holds(node.kind)
            self._masks[node] = mask[:, None]

    def _is(self, atom: str) -> Tensor:
        return full_match(self.characters, atom) & ~self.is_end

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
        if isinstance(node, Atom):
            return where(self._masks[node], rest[self.following], -1)
        if isinstance(node, Assertion):
            return where(self._masks[node], rest, -1)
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

        def grow(_: Tensor, current: Tensor) -> Iteration:
            grown = once_more(current).reshape(current.dims())
            return _differ(grown, current), [grown], []

        if node.most is None and syntax.can_be_empty(node.body):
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
