"""Methods that solve several matrices of one shape in step, to keep a GPU full."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from ._base import Method, Problem, Solution


def _shapes(problem: Problem) -> object:
    return problem.weight.shape, None if problem.fisher is None else problem.fisher.shape


@dataclass(frozen=True)
class StackingMethod(Method):
    """Whole linears of one shape that follow each other make a stack. A range of columns is solved alone."""

    solves_together: ClassVar[bool] = True

    @abstractmethod
    def stack_size(self, inputs: int, outputs: int, device_type: str) -> int:
        """The most matrices in a stack. It must not follow the memory: rounding follows it."""

    @abstractmethod
    def stacked_bytes(self, inputs: int, outputs: int) -> int:
        """The most memory that each further matrix of a stack takes, with its problem."""

    @abstractmethod
    def _solve_stack(self, problems: list[Problem]) -> list[Solution]: ...

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        stack: list[Problem] = []

        def solved() -> list[Solution]:
            solutions = self._solve_stack(stack) if stack else []
            stack.clear()
            return solutions

        for problem in problems:
            inputs, outputs = problem.weight.shape
            size = self.stack_size(inputs, outputs, problem.weight.device.type) if problem.sample is None else 1
            if stack and (size == 1 or _shapes(stack[0]) != _shapes(problem)):
                yield from solved()
            stack.append(problem)
            del problem
            if len(stack) == size:
                yield from solved()
        yield from solved()
