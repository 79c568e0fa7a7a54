"""The interface of a fitting loop, and the part of it that all share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from torch import Tensor

from covey.common.metrics import Tally, tally_of
from covey.learners.algorithm import Algorithm, Progress
from covey.learners.data.dataset import Dataset
from covey.learners.update.updater import Updater


class Fitter(ABC):
    def __init__(self, algorithm: Algorithm, updater: Updater, dataset: Dataset, epochs: int) -> None:
        self.updater, self.epochs = updater, epochs
        self._algorithm, self._dataset = algorithm, dataset
        self._steps = 0

    def announce(self) -> None:
        """Log what the user should know about the data. Called once, when the run's log is open."""
        self._dataset.warn_of_gaps()

    @abstractmethod
    def epoch(self, index: int) -> Iterator[Tally]:
        """One pass over the data. It gives the losses after each round of updates."""

    def _begin_round(self, steps: int) -> Progress:
        """Schedules run over all the epochs."""
        dataset = self._dataset
        episodes = self._steps * dataset.episodes // dataset.steps
        progress = Progress(self._steps, episodes, self.epochs * dataset.steps)
        self.updater.rate = self._algorithm.rate(progress)
        self._steps += steps
        return progress

    def _finish_round(self, metrics: Mapping[str, float | Tensor]) -> Tally:
        return self.updater.finish_round() | tally_of({"charts/learning_rate": self.updater.rate, **metrics})
