import asyncio
import dataclasses
import enum
import os
import sys

import numpy as np

import rankwise as rw


@dataclasses.dataclass
class Point:
    x: float
    tags: set


class Colour(enum.Enum):
    Red = 1


class Subject:
    def __init__(self, start):
        self.count = start
        self.open_streams = 0
        self.gate = None

    def shown(self, value):
        return repr(value)

    shown_mixed = shown

    def echo(self, value):
        return value

    echo_buffer = echo_halves = echo_unusual = echo_half = echo

    def evaluate(self, code):
        return eval(code, globals() | {"self": self, "torch": __import__("torch") if "torch" in code else None})

    floats = buffer = matrix = rows = point = colour = bytes = small = tagged = nothing = items = keep_prompts = (
        evaluate
    )

    def overwrite(self, numbers):
        numbers[0] = -1
        return numbers

    def lengths(self, texts, banned):
        return [0 if text in banned else len(text) for text in texts]

    def doubled(self, numbers):
        return 2 * numbers

    def own_part(self, part):
        return part

    def total(self, numbers):
        return sum(numbers)

    def rank(self):
        return rw.context().rank

    def add(self, amount):
        self.count += amount
        return self.count

    def save(self):
        return lambda count=self.count: count

    def load(self, state):
        self.count = state()

    def count_up(self):
        self.open_streams += 1
        try:
            for number in range(10**9):
                yield {"x": number, "tags": []}
        finally:
            self.open_streams -= 1

    async def spell(self, word):
        for letter in word:
            yield letter
        raise KeyError(word)

    async def meet(self):
        self.gate = self.gate or asyncio.Barrier(2)
        return await self.gate.wait()

    def keep(self, count):
        return rw.Remote(np.arange(count, dtype=np.float32) + 100 * rw.context().rank)

    def fetch(self, numbers):
        return numbers.fetch()

    fetch_prompts = fetch

    def exchange(self):
        comm = rw.context().comm.across("rust", "python")
        numbers = np.ones(2, np.float32)
        comm.all_reduce(numbers)
        return numbers, comm.all_gather_values({"x": comm.rank, "tags": ["py"]}), comm.broadcast_value(np.arange(3), 2)

    def interpreter(self):
        return sys.executable

    def die(self):
        os._exit(7)


class Plain:
    def one(self, a):
        return a

    def many(self):
        yield 1


class Caller:
    def use_rust(self, native, numbers):
        assert native.fetch(numbers=native.keep()) == [[0.0] * 3, [1.0] * 3]
        return native.total(numbers)
