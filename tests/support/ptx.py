"""Runs the few PTX instructions of a ring for one warp, with NumPy. A copy lands at its wait."""

import operator
import re

import numpy as np

LANES = np.arange(32)
_INTEGER = {
    "mov": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "mad": lambda a, b, c: a * b + c,
    "selp": lambda a, b, p: np.where(p, a, b),
    "shfl": lambda a, lane, *_: a[lane],
}


class Warp:
    """`memory` and `shared` hold a number for every two bytes. `shared` starts as NaN."""

    def __init__(self, number, memory, shared):
        self.number, self.memory, self.shared = number, memory, shared
        self.open, self.groups = [], []

    def run(self, lines, operands):
        self.registers = {f"${n + 1}": np.full(32, x) for n, x in enumerate(operands)}
        self.registers |= {"%tid.x": 32 * self.number + LANES, "0f00000000": np.zeros(32)}
        at = 0
        while at < len(lines):
            line, at = lines[at], at + 1
            if line.endswith(";") and not line.startswith("."):
                predicate, op, rest = re.fullmatch(r"(@p )?([^ ;]+) ?(.*);", line).groups()
                live = self.registers["p"] if predicate else np.full(32, True)
                if op != "bra.uni":
                    self.step(op, re.findall(r"\{.*?\}|[^ ,]+", rest), live)
                elif live.any():
                    assert live.all()
                    at = lines.index(f"{rest}:")

    def value(self, text):
        if text.startswith("["):
            return sum(map(self.value, text[1:-1].split("+")))
        if text.startswith("{"):
            return [self.registers[name] for name in text[1:-1].split(", ")]
        return self.registers[text] if text in self.registers else np.full(32, int(text))

    def step(self, op, args, live):
        name, *more = op.split(".")
        if name in _INTEGER or name == "setp":
            given = [
                self.value(x) % 2**32 if more[-1] == "u32" and name == "setp" else self.value(x)
                for x in args[1:]
            ]
            result = (_INTEGER.get(name) or getattr(operator, more[0]))(*given)
            self.registers[args[0]] = np.where(live, result, self.registers.get(args[0], result))
        elif name == "cp":
            self.copy(more[1], [*map(self.value, args)])
        elif name == "st":
            self.shared[self.value(args[0])[live] // 2] = self.value(args[1])[live]
        elif name != "bar":
            results = {"ldmatrix": self.matrices, "mma": self.product}[name](
                *map(self.value, args[1:])
            )
            self.registers.update(zip(args[0][1:-1].split(", "), results))

    def copy(self, kind, args):
        if kind == "cg":
            for to, source, _, size in zip(*args):
                assert to % 16 == source % 16 == 0 and to + 16 <= 2 * len(self.shared)
                self.shared[to // 2 + np.arange(8)] = np.nan
                self.open.append((to // 2, self.memory[source // 2 + np.arange(8)] if size else 0))
        elif kind == "commit_group":
            self.groups, self.open = [*self.groups, self.open], []
        while kind == "wait_group" and len(self.groups) > args[0][0]:
            for to, vector in self.groups.pop(0):
                self.shared[to : to + 8] = vector

    def matrices(self, addresses):
        """Here a register holds a whole matrix of 8 by 8."""
        assert not (addresses % 16).any()
        return self.shared[addresses[:, None] // 2 + np.arange(8)].reshape(4, 8, 8)

    def product(self, a, b, sums):
        result = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack(b).T
        return [
            x + result[LANES // 4 + n // 2 * 8, LANES % 4 * 2 + n % 2] for n, x in enumerate(sums)
        ]
