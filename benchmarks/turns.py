"""Lets contenders share one GPU: they start side by side, and each has the machine alone for its timed steps.

All import their libraries at once, and wait before loading until the card has room for them. Whoever has
warmed up then takes its turn, while the others are paused.
"""

import time
from collections.abc import Iterator
from math import inf

from contenders import Contender

# What a process holds of the GPU before it loads a model.
CONTEXT_GIB = 0.6
# A turn ends with the last step, or after this long if enough steps were timed.
TURN_SECONDS = 10
ENOUGH_STEPS = 6


class Turns:
    def __init__(
        self,
        sizes: dict[Contender, int],
        warm_steps: int,
        room: float = inf,
        timeout: float = inf,
        deadline: float = inf,
    ) -> None:
        """`sizes` and `room` are in GiB. `timeout` is for each contender, without its pauses."""
        self._sizes, self._warm_steps, self._room, self._timeout = dict(sizes), warm_steps, room, timeout
        self._deadline = time.perf_counter() + deadline
        self._starting: list[Contender] = []
        self._waiting: list[Contender] = []
        self._working: list[Contender] = []
        self._timed: set[Contender] = set()

    def add(self, contender: Contender, size: int) -> None:
        self._sizes[contender] = size
        # Until its turn, none of its steps counts.
        contender.timed = slice(0, 0)
        contender.start()
        self._starting.append(contender)

    def __iter__(self) -> Iterator[Contender]:
        """Each, once it has ended."""
        groups = (self._starting, self._waiting, self._working)
        try:
            for contender, size in list(self._sizes.items()):
                self.add(contender, size)
            while any(groups):
                ended = [(one, group) for group in groups for one in group if not self._goes_on(one)]
                for contender, group in ended:
                    group.remove(contender)
                if ended:
                    # While the caller reports, nobody may run past the steps that should be timed.
                    self._pause_all()
                    yield from (contender for contender, _ in ended)
                    self._pause_all(False)
                self._admit()
                for contender in self._working:
                    if contender not in self._timed and len(contender.metrics()) >= self._warm_steps:
                        self._take_turn(contender)
                time.sleep(0.01)
        finally:  # Ctrl-C must not leave paused processes holding the card.
            for group in groups:
                for contender in group:
                    contender.kill()

    def _goes_on(self, contender: Contender) -> bool:
        if contender.running and (contender.seconds > self._timeout or time.perf_counter() > self._deadline):
            contender.kill(f"It was out of time after {contender.seconds:.0f} s of its own.")
            contender.wait()
        return contender.running

    def _admit(self) -> None:
        for contender in list(self._starting):
            contender.metrics()
            if "Loading" in contender.reached:
                contender.pause()
                self._starting.remove(contender)
                self._waiting.append(contender)
        # A plan goes by the memory that is free, so nothing is loaded before all are made.
        if any(contender.peer is None for contender in self._starting):
            return
        for contender in [one for one in self._sizes if one in self._waiting]:
            held = sum(self._sizes[one] for one in self._working)
            held += CONTEXT_GIB * (len(self._starting) + len(self._waiting) - 1)
            if held + self._sizes[contender] <= self._room or not self._working:
                self._waiting.remove(contender)
                self._working.append(contender)
                contender.pause(False)

    def _pause_all(self, paused: bool = True) -> None:
        # First those that are taking steps.
        for contender in sorted(self._working + self._starting, key=lambda one: "Step 1" not in one.reached):
            contender.pause(paused)

    def _take_turn(self, contender: Contender) -> None:
        self._timed.add(contender)
        self._pause_all()
        time.sleep(0.5)  # The GPU finishes what the others had queued.
        # The step that the pause fell in is not timed either. Tuneloft may be one step past its report.
        first, began = len(contender.metrics()) + (1 if contender.peer else 2), time.perf_counter()
        contender.pause(False)
        while self._goes_on(contender) and (done := len(contender.metrics())) != contender.recipe.max_steps:
            if done >= first + ENOUGH_STEPS and time.perf_counter() > began + TURN_SECONDS:
                break
            time.sleep(0.05)
        contender.timed = slice(first, len(contender.metrics()))
        if contender.peer and contender.running:
            contender.kill()
        elif contender.timed.stop != contender.recipe.max_steps and not contender.running:
            contender.kill("It ended in its turn.")
        self._pause_all(False)
