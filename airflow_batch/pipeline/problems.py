"""Mistakes in a pipeline or its input, and how they are shown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.schemas import Location, json_path

MAX_PROBLEMS = 100
"""Checking stops here: a file with more is not a pipeline with mistakes, but something else."""

Finding = tuple[str, str] | None
"""A message and a suggestion."""


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    location: Location
    message: str
    suggestion: str = ""

    @property
    def path(self) -> str:
        return json_path(self.location)

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return ": ".join(filter(None, (place, self.path, f"{self.message} {self.suggestion}".rstrip())))


class InvalidPipelineError(BatchError):
    def __init__(self, problems: Sequence[Problem], name: str) -> None:
        super().__init__(problems, name)
        self.problems = problems
        self.name = name
        """The best guess at the pipeline's DAG id."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InvalidInputError(BatchError):
    """A run's input cannot be read, or is not what its pipeline declares."""


class CannotContinueError(Exception):
    """The problems found so far make it pointless to look for more."""


class Problems:
    """Collects one file's problems."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.found: list[Problem] = []

    def add(self, location: Location, message: str, suggestion: str = "", *, line: int | None = None) -> None:
        if len(self.found) >= MAX_PROBLEMS:
            raise self.fatal((), f"Checking stopped after {MAX_PROBLEMS} problems.")
        if (problem := Problem(self.file, line, location, message, suggestion)) not in self.found:
            self.found.append(problem)

    def unknown(self, location: Location, what: str, word: str, known: Iterable[str]) -> None:
        self.add(location, f"Unknown {what} {word!r}.", did_you_mean(word, known))

    def fatal(
        self, location: Location, message: str, suggestion: str = "", *, line: int | None = None
    ) -> CannotContinueError:
        """Records a last problem, and returns the error to raise."""
        self.found.append(Problem(self.file, line, location, message, suggestion))
        return CannotContinueError()
