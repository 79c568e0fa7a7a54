"""`history.json`: what a run was trained with besides its present settings, and what its resumes changed."""

import importlib.metadata
import itertools
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from covey.actors.envs.arguments import without_secrets
from covey.cluster.checkpoints.changes import changed_settings, changes
from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.run_config import KEEPS_WEIGHTS, RunConfig
from covey.cluster.planning.sources import Sources
from covey.cluster.rundir.manifest import Manifest, readable_manifests
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.secrets import redacted
from covey.common.settings import having
from covey.common.text import short_digest

log = logging.getLogger("covey")

HISTORY = "history.json"
_LOST_REPLAY = "the replay was left out"
_CHANGE = re.compile(rf"(\w+) was .*, and is now .*|the .* has changed \(.*|{_LOST_REPLAY}.*", re.DOTALL)
"""Among a manifest's reasons for being inexact, those that tell of other training, not only other bits."""


@dataclass(frozen=True)
class Resume:
    """One that changed how the run trains."""

    changes: list[str]
    steps: int | None = None
    serial: int = 0
    """Of the checkpoint that it went on from. Neither is known without `history.json`."""


@dataclass(frozen=True)
class History:
    covey: str = field(default_factory=lambda: importlib.metadata.version("covey"))
    sources: Sources = field(default_factory=dict)
    """Like `covey`, as of the latest start."""
    resumes: list[Resume] = field(default_factory=list)

    def write(self, storage: Storage) -> None:
        storage.write(HISTORY, json.dumps(asdict(self), indent=1).encode())


def note_start(storage: Storage, experiment: Experiment, found: FoundCheckpoint | None) -> None:
    """What was changed on the way to a checkpoint that has been given up no longer counts."""
    resumes = []
    if found:
        before = read_history(storage) or History()
        resumes = [resume for resume in before.resumes if resume.serial < found.place.serial]
        if changed := sorted(_changes(found.manifest, experiment)):
            resumes.append(Resume(changed, found.place.steps, found.place.serial))
    History(sources=experiment.sources, resumes=resumes).write(storage)


def _changes(saved: Manifest, experiment: Experiment) -> Iterator[str]:
    both = saved.sources.keys() & experiment.sources.keys()
    for change in changed_settings(saved, experiment).values():
        is_by_content = change.name in both and (change.edited or change.name == "opponent")
        if not change.keeps_exact and not is_by_content:
            yield str(change)
    for name in both - having(RunConfig, KEEPS_WEIGHTS):
        before, after = (short_digest(*sorted(own[name])) for own in (saved.sources, experiment.sources))
        if before != after:
            yield f"the {name}{'' if name == 'opponent' else ' code'} was {before}, and is now {after}"
    yield from map(str, changes({"covey": saved.platform.get("covey")}, {"covey": History().covey}).values())
    if experiment.algorithm.replay() and not (saved.shards and experiment.run.checkpoint_replay):
        yield _LOST_REPLAY


def read_history(storage: Storage) -> History | None:
    """None if the run has neither the file nor a checkpoint."""
    try:
        fields = json.loads(storage.read(HISTORY))
        return History(fields["covey"], fields["sources"], [Resume(**one) for one in fields["resumes"]])
    except FileNotFoundError:
        pass
    except (ValueError, TypeError, KeyError):
        log.warning("%s is damaged, so the run's checkpoints are read instead.", path_of(storage, HISTORY))
    return _from_manifests([manifest for _, manifest in readable_manifests(storage)])


def _from_manifests(manifests: list[Manifest]) -> History | None:
    if not manifests:
        return None
    newest = manifests[0]
    changed = [
        redacted(reason)
        for reason in newest.inexact
        if (match := _CHANGE.fullmatch(reason)) and match[1] not in newest.platform.keys() - {"covey"}
    ]
    if newest.config.get("schedule") == "async":  # It is never exact, and so notes no other reason.
        changed += [
            str(change)
            for later, earlier in itertools.pairwise(manifests)
            for change in changes(earlier.config, without_secrets(later.config)).values()
            if change.name not in having(RunConfig, KEEPS_WEIGHTS)
        ]
    return History(
        newest.platform.get("covey", "unknown"), newest.sources, [Resume(changed)] if changed else []
    )
