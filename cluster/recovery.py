"""Starting the workers from the newest sound checkpoint, at first and after each loss."""

import logging

from covey.cluster.checkpoints.find import FoundCheckpoint, find_checkpoint
from covey.cluster.checkpoints.restore import Restored, restore
from covey.cluster.checkpoints.save import Checkpointer
from covey.cluster.lifecycle import RunContext
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.manifest import CheckpointId, Damaged
from covey.cluster.sizing import Sizing
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import CannotSplit, Rearrange, WorkerLost
from covey.common.errors import CheckpointError, TrainingError
from covey.common.state import Columns

log = logging.getLogger("covey")


class Recovery:
    def __init__(
        self,
        experiment: Experiment,
        fleet: Fleet,
        context: RunContext,
        saver: Checkpointer,
        initial: Columns | None,
    ) -> None:
        """`initial` has the weights to start from while there is no checkpoint."""
        self._experiment, self._fleet, self._context, self._saver = experiment, fleet, context, saver
        self._run, self._status, self._initial = experiment.run, context.status, initial
        self.sizing = Sizing(experiment, fleet, context.stop_reason)
        self._damaged: dict[CheckpointId, CheckpointError] = {}
        self._losses_in_a_row = 0
        self._furthest_saved = saver.newest.place.steps if saver.newest else -1

    def restore(self) -> Restored:
        """From the newest checkpoint. If its replay turns out to be damaged, from the one before."""
        while True:  # Ends when no checkpoint is left.
            found, storage = self._saver.newest, self._context.storage
            try:
                restored = restore(
                    self._experiment, self._fleet, storage, found, self._initial, self.sizing.arrange
                )
                break
            except Damaged as error:
                if found is None or (found.is_chosen and not self._status.has_begun):
                    raise
                self._damaged[found.place] = error
                self._find(until=found.place)
        self._saver.build_on(restored.same_replay)
        self._context.go_back_to(found)
        return restored

    def _find(self, until: CheckpointId) -> FoundCheckpoint | None:
        storage, replay = self._context.storage, self._run.checkpoint_replay
        self._saver.newest = find_checkpoint(storage, replay, until=until, damaged=self._damaged)
        return self._saver.newest

    def after(self, lost: WorkerLost, was_running: bool) -> None:
        """Count the loss, and end the run or pick the checkpoint for `restore`."""
        # Ray may take seconds to notice that a node is gone, and the first try to recover then fails too.
        is_same_loss = not was_running and self._losses_in_a_row and self.sizing.has_lost_node()
        try:
            self._saver.finish(None)
        except WorkerLost as also:
            log.debug("The checkpoint in progress is lost too: %s.", also)
        newest, status = self._saver.newest, self._status
        if reason := self._context.stop_reason():  # A scheduler's SIGTERM often reaches the workers too.
            status.fall_back_to(newest.manifest if newest else None)
            status.end("stopped", f"{reason}, and {lost}")
            return
        if isinstance(lost, CannotSplit):
            self.sizing.give_up_slices(lost)
        if isinstance(lost, Rearrange) or is_same_loss:
            return
        if newest and newest.place.steps > self._furthest_saved:
            self._furthest_saved, self._losses_in_a_row = newest.place.steps, 0
        self._losses_in_a_row += 1
        if self._losses_in_a_row > self._run.max_recoveries:
            raise TrainingError(
                f"Giving up after {self._run.max_recoveries} recoveries with no new checkpoint between "
                f"them: {lost}. If that is an actor, {self._experiment.recipe.source.name} most likely "
                "hangs or crashes its process; --inline shows where. If it is only slow, raise "
                "round_timeout. On a cluster, there may be no room for it."
            ) from lost
        try:
            newest = newest and self._find(until=newest.place)
        except CheckpointError as error:
            raise TrainingError(f"Cannot recover, though {lost}: {error}") from None
        status.recoveries += 1
        steps = newest.place.steps if newest else 0
        log.warning("Recovery %d: %s. Rolling back to step %d.", status.recoveries, lost, steps)
