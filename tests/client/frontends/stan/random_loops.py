"""Random programs of nested loops, branches and jumps, whose iterations depend on each other in any way."""

import numpy as np

SIZE = 12
DATA = {
    "x": np.random.default_rng(0).normal(size=SIZE),
    "g": np.random.default_rng(1).integers(1, SIZE + 1, SIZE),
    "few": np.random.default_rng(2).integers(0, 4, SIZE),
}
_HEAD = f"""
functions {{
  real folded(real z, int k) {{
    if (k == 0) return z;
    for (i in 1:k) {{
      if (i == 3) return -z;
    }}
    if (z > 0.1) return sin(z);
    return z / k;
  }}
}}
data {{ vector[{SIZE}] x; array[{SIZE}] int g; array[{SIZE}] int few; }}
parameters {{ vector[{SIZE}] p; real q; }}
transformed parameters {{
  vector[{SIZE}] u = p;
  vector[{SIZE}] v = x;
  matrix[{SIZE}, 3] m = rep_matrix(0.5, {SIZE}, 3);
  real a = q;
  real b = 0;
  real total = 0;
  {{
    int c = 0;
"""
_TAIL = """
    total += c;
  }
}
model { target += total + a + 2 * b + (u + 3 * v + m * [1, 2, 3]')' * x; }
"""


class _Writer:
    def __init__(self, seed):
        self._random, self._counters, self._locals, self._names = np.random.default_rng(seed), [], [], 0

    def one_of(self, *choices):
        choice = choices[self._random.integers(len(choices))]
        return choice() if callable(choice) else choice

    def counter(self):
        return self.one_of(*self._counters, self._counters[-1])

    def index(self):
        n = self.counter()
        far = f"g[{n}]", f"{SIZE + 1} - {n}", f"c % {SIZE} + 1", "2"
        return self.one_of(n, n, n, n, f"max({n} - 1, 1)", f"max({n} - 2, 1)", f"min({n} + 1, {SIZE})", *far)

    def element(self):
        column = self.one_of("1", "3", f"{self.counter()} % 3 + 1")
        return self.one_of(
            f"u[{self.index()}]",
            f"v[{self.index()}]",
            f"m[{self.index()}, {column}]",
            "a",
            "b",
            *self._locals,
        )

    def leaf(self):
        n = self.counter()
        ragged = f"0.2 * sum({self.one_of('u', 'v', 'p')}[1:{n}] .* tail(x, {n}))", f"log_sum_exp(p[{n}:])"
        return self.one_of(
            self.element,
            self.element,
            f"p[{self.index()}]",
            f"x[{n}]",
            "q",
            "0.1 * c",
            lambda: self.one_of(*ragged),
        )

    def value(self):
        return self.one_of(
            self.leaf,
            lambda: f"0.5 * {self.leaf()} + {self.leaf()}",
            lambda: f"tanh({self.leaf()} * {self.leaf()})",
            lambda: f"({self.condition()} ? {self.leaf()} : {self.leaf()})",
            lambda: f"folded({self.leaf()}, few[{self.counter()}])",
        )

    def condition(self):
        n = self.counter()
        return self.one_of(
            f"x[{n}] > 0",
            f"few[{n}]",
            f"{n} > 2 && x[{n} - 1] < 0.5",
            f"{n} == 7",
            lambda: f"{self.leaf()} > 0.123",
        )

    def statement(self, depth):
        simple = [
            lambda: f"{self.element()} = {self.value()};",
            lambda: f"{self.element()} = {self.value()};",
            lambda: f"{self.element()} += 0.3 * {self.value()};",
            lambda: f"total += {self.value()};",
            lambda: f"m[{self.index()}] = m[{self.index()}] * 0.5 + {self.leaf()};",
            lambda: f"c += {self.one_of('1', f'few[{self.counter()}]')};",
        ]
        nested = [
            lambda: f"if ({self.condition()}) {self.block(depth + 1)}",
            lambda: f"if ({self.condition()}) {self.block(depth + 1)} else {self.block(depth + 1)}",
            lambda: f"if ({self.condition()}) {self.one_of('continue', 'continue', 'break')};",
            lambda: self.loop(depth + 1),
        ]
        return self.one_of(*simple, *nested * (depth < 2))

    def block(self, depth):
        lines, before = [], list(self._locals)
        if self._random.random() < 0.3:
            lines.append(f"real t{self._names} = {self.value()};")
            self._locals.append(f"t{self._names}")
            self._names += 1
        lines += [self.statement(depth) for _ in range(self._random.integers(1, 4 - bool(depth)))]
        self._locals = before
        return "{\n" + "\n".join(lines) + "\n}"

    def loop(self, depth):
        ends = [f"1:{SIZE}", f"3:{SIZE}", "1:3"]
        ends += [f"1:few[{self.counter()}]", f"{self.counter()}:{SIZE}"] if self._counters else []
        header = f"for (n{self._names} in {self.one_of(*ends)}) "
        self._counters.append(f"n{self._names}")
        self._names += 1
        body = self.block(depth)
        self._counters.pop()
        return header + body


def random_program(seed):
    return _HEAD + _Writer(seed).loop(0) + _TAIL
