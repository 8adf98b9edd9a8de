"""Making updates through compiled code, which is checked against eager updates before it is trusted.

Whether an update is compiled follows from the run and the update's number, never from where the run was resumed.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from offline_rl._core.batch import Rows
from offline_rl._core.console import warn
from offline_rl._core.errors import first_line
from offline_rl._train import rewinding
from offline_rl._train.compiled.compiler import Compiled, Compiler
from offline_rl._train.compiled.packing import pack_state
from offline_rl._train.compiled.recording import CannotCompile, Program, record
from offline_rl._train.device import generator_of
from offline_rl._train.updater import Switches, Updater
from offline_rl.algorithms.base import Algorithm

CHECKED_UPDATES = 3
# A kind of update that comes more seldom than this is not worth compiling.
LONGEST_PERIOD = 16
MOST_KINDS = 8
# Eagerly, every intermediate result is rounded to 16 bits. Compiled, few are.
BFLOAT16_TOLERANCE = 0.5
_SEE_CHECK = "`offline_rl.check_algorithm` says what to do"
Batch = Sequence[Rows]
"""The rows, and a sampler's candidates if it has any."""


@dataclasses.dataclass
class _Kind:
    """Updates that run the same operations."""

    due: dict[int, bool]
    """What `every` answered for each period."""
    situation: object
    """The frozen weights, the modules' modes and the batch's layout."""
    compiled: Compiled | None = None
    fixed_arguments: list[Tensor] = dataclasses.field(default_factory=list)
    checks_left: int = CHECKED_UPDATES

    def run(self, batch: Batch) -> Tensor | None:
        assert self.compiled
        results = self.compiled(_tensors_in(batch) + self.fixed_arguments)
        return results[0] if results else None


class Engine:
    """Is called like its updater. `name` is `compiled` or `eager`, and turns to `eager` if compiling fails."""

    def __init__(self, updater: Updater, name: str = "eager") -> None:
        self.updater = updater
        self.name = name
        self.check_stop: Callable[[], None] = lambda: None
        """Is called while it waits for the compiler, when the state is that from before the update."""
        self.seconds_preparing = 0.0
        self._compiler = Compiler()
        self._kinds: list[_Kind] = []
        self._switches: Switches | None = None
        self._last_compiled = 0

    def __call__(self, number: int, *batch: Rows) -> Tensor | None:
        if self.name == "eager":
            return self.updater(number, *batch)
        if self._switches is None:
            pack_state(self.updater)
            self._switches = self.updater.switches()
        if number == self._last_compiled + LONGEST_PERIOD:
            self._compiler.close()
        situation = (
            self._switches,
            [(name, values.shape, values.dtype) for rows in batch for name, values in rows.items()],
        )
        for kind in self._kinds:
            if kind.situation == situation and all(due == (number % period == 0) for period, due in kind.due.items()):
                return self._checked(kind, number, batch) if kind.checks_left else kind.run(batch)
        return self._checked(_Kind({}, situation), number, batch)

    def _checked(self, kind: _Kind, number: int, batch: Batch) -> Tensor | None:
        """Make the update eagerly, and then again through compiled code. If that fails, the eager one stands."""
        updater = self.updater
        start = _Moment(updater)
        with _periods_asked(updater.algorithm) as periods:
            result = updater(number, *_copied(batch))
        began = time.monotonic()
        end = _Moment(updater)
        self._switches = end.switches
        # An optimiser's first step may differ from its others.
        if any(name.startswith("optimiser.") for name in end.tensors.keys() - start.tensors.keys()):
            return result
        try:
            # Also of an update that stays eager, since the compiled ones would miss what it changed.
            end.require_nothing_unsaved_since(start)
            if not kind.compiled:
                kind.due = {period: number % period == 0 for period in periods}
                is_seldom = math.lcm(*(period for period, due in kind.due.items() if due)) > LONGEST_PERIOD
                if is_seldom or end.switches != start.switches:
                    return result
                self._compile(kind, number, batch, start)
                self._kinds.append(kind)
            start.restore()
            compiled_result = kind.run(batch)
            is_coarse = updater.algorithm.settings.precision == "bfloat16"
            tolerance = BFLOAT16_TOLERANCE if is_coarse else rewinding.TOLERANCE
            fault = rewinding.difference(updater.state, start.tensors, end.tensors, tolerance)
            if fault:
                raise CannotCompile(fault)
        except Exception as error:
            end.restore()
            warn(f"The update cannot be compiled: {first_line(error)}. Training goes on eagerly, which is slower.")
            self.name = "eager"
            self.close()
            return result
        finally:
            self.seconds_preparing += time.monotonic() - began
        kind.checks_left -= 1
        return compiled_result

    def _compile(self, kind: _Kind, number: int, batch: Batch, start: "_Moment") -> None:
        if len(self._kinds) >= MOST_KINDS:
            raise CannotCompile(f"it has more than {MOST_KINDS} kinds of update, each with other operations or shapes")

        def recorded() -> tuple[Program, list[Tensor]]:
            start.restore()
            copy = _copied(batch)
            return record(lambda: self.updater(number, *copy), _tensors_in(copy))

        program, kind.fixed_arguments = recorded()
        again, its_arguments = recorded()
        pairs = zip(kind.fixed_arguments, its_arguments, strict=False)
        if repr(program) != repr(again) or not all(a.data_ptr() == b.data_ptr() or a.equal(b) for a, b in pairs):
            raise CannotCompile(f"its operations differ each time. {_SEE_CHECK}")
        start.restore()
        kind.compiled = self._compiler.load(program, self.check_stop)
        self._last_compiled = number

    def close(self) -> None:
        self._compiler.close()
        self._kinds.clear()


class _Moment:
    """All that an update may change."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self.tensors = rewinding.copy_of(updater.state)
        self.switches = updater.switches()
        self._live = updater.state()
        self._addresses = {name: tensor.data_ptr() for name, tensor in self._live.items()}
        self._unsaved = rewinding.global_generators()
        self._unsaved |= {f"`{name}`": text for name, text in rewinding.plain_attributes(updater.algorithm).items()}
        self._unsaved["an option of the optimiser"] = [
            [value for value in group.values() if isinstance(value, float | tuple)]
            for group in updater.optimiser.param_groups
        ]
        self._generator = generator_of(updater.device).get_state()

    def restore(self) -> None:
        rewinding.put_back(self._updater.state, self.tensors)
        generator_of(self._updater.device).set_state(self._generator)

    def require_nothing_unsaved_since(self, start: "_Moment") -> None:
        for name, value in self._unsaved.items():
            if value != start._unsaved.get(name, value):
                raise CannotCompile(f"{name} changes in training, and is no parameter or buffer. {_SEE_CHECK}")
        for name, address in start._addresses.items():
            if address != self._addresses.get(name):
                raise CannotCompile(f"{name} is replaced, not changed in place. {_SEE_CHECK}")


@contextlib.contextmanager
def _periods_asked(algorithm: Algorithm) -> Iterator[set[int]]:
    earlier = algorithm._periods
    algorithm._periods = set()
    try:
        yield algorithm._periods
    finally:
        algorithm._periods = algorithm._periods | earlier


def _tensors_in(batch: Batch) -> list[Tensor]:
    return [values.contiguous() for rows in batch for values in rows.values()]


def _copied(batch: Batch) -> Batch:
    """An algorithm may change its batch in place."""
    return [
        {name: values.clone(memory_format=torch.contiguous_format) for name, values in rows.items()} for rows in batch
    ]
