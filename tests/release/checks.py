"""What the tests of every format's fixtures share."""

import hashlib
import json

import numpy as np
import safetensors.numpy

import covey

# Another processor rounds differently, by about 1e-7. A state that is restored wrongly costs 1e-4 or more.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def assert_close(weights, file):
    for name, expected in sorted(safetensors.numpy.load(file.read_bytes()).items()):
        np.testing.assert_allclose(weights[name], expected, **TOLERANCE, err_msg=f"{name} differs")


def manifest_of(folder):
    """The path and the fields of a fixture's only manifest."""
    (path,) = folder.glob("checkpoints/*/manifest.json")
    return path, json.loads(path.read_text())


def write_manifest(path, fields):
    fields = {name: value for name, value in fields.items() if name != "checksum"}
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(fields | {"checksum": checksum}))


def scramble(folder, part, tensor):
    """Moves a stored tensor's numbers on by one place, and leaves the checkpoint sound."""
    path, manifest = manifest_of(folder)
    file = folder / manifest[part]["path"]
    with safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    tensors = safetensors.numpy.load(file.read_bytes())
    tensors[tensor] = np.roll(tensors[tensor], 1)
    file.write_bytes(data := safetensors.numpy.save(tensors, metadata))
    manifest[part] |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    write_manifest(path, manifest)


def assert_status_as_written(folder):
    written, status = json.loads((folder / "status.json").read_text()), covey.status(folder)
    for key in written.keys() - {"pid", "workers", "evaluator"}:
        assert status[key] == written[key], f"{key} was {written[key]!r}, and is now {status[key]!r}"


def assert_exact_but_for_the_platform(folder, fixture):
    """`folder` is a copy of `fixture` that was resumed."""
    status = covey.status(folder)
    excused = tuple(f"{part} was " for part in manifest_of(fixture)[1]["platform"])
    reasons = [reason for reason in status["inexact_because"] if not reason.startswith(excused)]
    assert not reasons, reasons
    assert status["exact"] == (not status["inexact_because"])
