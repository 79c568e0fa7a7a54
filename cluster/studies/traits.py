"""All that decides how a run trained: its settings, code and inputs, and what was done to it on the way."""

import logging
from collections.abc import Sequence
from typing import Any

from covey.cluster.checkpoints.history import History, Resume, read_history
from covey.cluster.checkpoints.records import read_commands
from covey.cluster.checkpoints.start import Start
from covey.cluster.planning.commands import Command
from covey.cluster.planning.sources import Sources
from covey.cluster.rundir.digests import read_digests
from covey.cluster.rundir.manifest import readable_manifests
from covey.cluster.studies.differences import identity, material, show
from covey.cluster.studies.runs import SavedRun
from covey.common.errors import CheckpointError
from covey.common.state import encode
from covey.common.text import short_digest
from covey.learners.policy_file import weights_sha256

log = logging.getLogger("covey")

Traits = dict[str, Any]

_CODE = {"env": ("env", "wrappers"), "network": ("network", "memory"), "algorithm": ("algorithm",)}
"""For each entry of a run's sources that is code, the settings that name it."""
_INPUTS = ("init_from", "prefill", "demos", "data", "opponent", "eval_opponent")


def traits_of(runs: Sequence[SavedRun]) -> list[Traits]:
    """Runs that trained alike get equal traits. A file counts by its digest, if the run has noted one."""
    histories = [read_history(run.storage) for run in runs]
    sources = [_sources(run, history) for run, history in zip(runs, histories, strict=True)]
    traits = [material(run.config) for run in runs]
    _name_code(traits, sources)
    _name_inputs(traits, sources)
    for run, history, own in zip(runs, histories, traits, strict=True):
        if history:
            own |= {"covey_version": history.covey, "resumed": _resumed(history.resumes)}
        own["steered"] = _steered(run)
    traits = [{name: value for name, value in own.items() if value is not None} for own in traits]
    # A run that never got under way has only its settings, and is listed with the runs that have the same.
    settings = [identity(material(run.config)) for run in runs]
    begun = {key: own for key, own, history in zip(settings, traits, histories, strict=True) if history}
    return [
        own if history or run.reports else begun.get(key, own)
        for run, history, key, own in zip(runs, histories, settings, traits, strict=True)
    ]


def _sources(run: SavedRun, history: History | None) -> Sources:
    """The digests of the run's code, and of `init_from` and `prefill` as they were when it began."""
    try:
        start = Start.read(run.storage) or Start(None, None)
    except CheckpointError as error:
        log.warning("%s", error)
        start = Start(None, None)
    digests = {"init_from": start.weights and weights_sha256(start.weights), "prefill": start.prefill}
    inputs = {name: {digest: "its content"} for name, digest in digests.items() if digest}
    return (history.sources if history else {}) | inputs


def _name_code(traits: Sequence[Traits], sources: Sequence[Sources]) -> None:
    """Gives copies of a file one path, and adds a trait such as `env_code` where versions of it differ."""
    paths: dict[str, Any] = {}
    versions: dict[tuple[str, ...], list[tuple[Traits, dict[str, str]]]] = {}
    for own, known in zip(traits, sources, strict=True):
        for kind in sorted(_CODE.keys() & known.keys()):
            names, digests = [name for name in _CODE[kind] if name in own], sorted(known[kind])
            for name in names:
                own[name] = paths.setdefault(identity([name, show(own[name]), digests]), own[name])
            versions.setdefault((kind, *(show(own[name]) for name in names)), []).append((own, known[kind]))
    for (kind, *_), members in versions.items():
        shared = set.intersection(*(set(pieces) for _, pieces in members))
        if any(pieces.keys() - shared for _, pieces in members):
            for own, pieces in members:
                edited = ", ".join(sorted({pieces[digest] for digest in pieces.keys() - shared}))
                own[f"{kind}_code"] = f"{edited} ({short_digest(*sorted(pieces))})".lstrip()


def _name_inputs(traits: Sequence[Traits], sources: Sequence[Sources]) -> None:
    """Gives inputs with the same content one path. A path that has held several contents gets a digest."""
    for name in _INPUTS:
        having = [
            (own, short_digest(*sorted(known[name])))
            for own, known in zip(traits, sources, strict=True)
            if name in own and name in known
        ]
        paths = {digest: own[name] for own, digest in reversed(having)}
        for own, digest in having:
            is_shared = [*paths.values()].count(paths[digest]) > 1
            own[name] = f"{show(paths[digest])} ({digest})" if is_shared else paths[digest]


def _resumed(resumes: Sequence[Resume]) -> str | None:
    texts = [
        ("" if resume.steps is None else f"at step {resume.steps:,}: ") + "; ".join(resume.changes)
        for resume in resumes
    ]
    return "; ".join(texts) or None


def _steered(run: SavedRun) -> str | None:
    for _, manifest in readable_manifests(run.storage):
        try:
            commands = read_commands(run.storage, manifest)
        except CheckpointError as error:
            log.warning("%s", error)
            continue
        return _described([command for command in commands if command.rounds < manifest.rounds])
    last = ""  # Its checkpoints may have been deleted, to make room.
    for digest in read_digests(run.storage, 0):
        if digest.learner:  # A witness plays rounds that the run has not trained on.
            last = digest.commands
    return f"yes ({last[:8]})" if last else None


def _described(commands: Sequence[Command]) -> str | None:
    """What was steered, with a digest of the arguments, values and rounds."""
    if not commands:
        return None
    names = dict.fromkeys(
        name for one in commands for name in ([one.call.name] if one.call else one.settings)
    )
    digest = short_digest(*(encode(command.to_state()).hex() for command in commands))
    return f"{', '.join(names)} after round {commands[0].rounds:,} ({digest})"
