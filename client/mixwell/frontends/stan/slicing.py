"""Cuts a block down to the statements that some of its variables need."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from mixwell.frontends.stan import syntax as s

RANDOM = "#random"  # what every random number depends on
CHECKS = "#checks"  # what `reject` and the calls of void functions assign


def _names(*nodes: s.Node | None) -> set[str]:
    found = [x for node in nodes if node for x in s.descendants(node)]
    names = {x.name for x in found if isinstance(x, s.Name | s.Outline)}
    return names | {RANDOM} if any(map(s.is_random, found)) else names


def _targets(node: s.Statement) -> list[str]:
    match node:
        case s.Declaration():
            return [node.name]
        case s.Assignment():
            return s.assigned_names(node.target)
        case s.Jump():
            return list(node.exits)
    return [CHECKS]


class Slicer:
    def __init__(self, block: s.Block) -> None:
        self._block = block
        self._needs: dict[str, set[str]] = defaultdict(set)
        self._visit(block, set())

    def _visit(self, node: s.Statement | None, control: set[str]) -> None:
        """`control` are the variables that decide whether it runs."""
        match node:
            case s.Block():
                for statement in node.statements:
                    self._visit(statement, control)
            case s.Branch():
                for arm in node.chosen, node.otherwise:
                    self._visit(arm, control | _names(node.condition))
            case s.For() | s.While():
                header = _names(node.first, node.last) if isinstance(node, s.For) else _names(node.condition)
                self._visit(node.body, control | header | node.body.exits)
            case s.Statement():
                for name in _targets(node):
                    self._needs[name] |= _names(node) | control

    def needs(self, names: Iterable[str]) -> set[str]:
        """With the names themselves, and those of earlier blocks."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._needs.get(name, ())
        return found

    def block_for(self, names: Iterable[str]) -> s.Block:
        kept = self._kept(self._block, self.needs(names))
        return kept if isinstance(kept, s.Block) else s.Block(self._block.at, [])

    def _kept(self, node: s.Statement | None, needed: Collection[str]) -> s.Statement | None:
        match node:
            case s.Block():
                statements = [kept for x in node.statements if (kept := self._kept(x, needed))]
                return replace(node, statements=statements) if statements else None
            case s.Branch():
                chosen, otherwise = self._kept(node.chosen, needed), self._kept(node.otherwise, needed)
                if chosen or otherwise:
                    return replace(node, chosen=chosen or s.Block(node.at, []), otherwise=otherwise)
            case s.For() | s.While():
                return (body := self._kept(node.body, needed)) and replace(node, body=body)
            case s.Statement() if any(name in needed for name in _targets(node)):
                return node
        return None
