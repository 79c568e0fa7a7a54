"""Where credentials are: the files that hold some, and the variables that settings take them from."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from covey.common.config_file import VARIABLE

_NAMES = """
    .env .env.* .env-* .env_* *.env .envrc .flaskenv
    .netrc _netrc .git-credentials .gitcookies .pypirc .npmrc .pgpass .my.cnf .htpasswd .authinfo* .*_history
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.ppk *.p8 *.p12 *.pfx *.jks *.keystore *.keytab *.kdbx
    .ssh .gnupg .password-store .ray .aws .azure .oci .gsutil .kaggle .kube .docker .dockercfg .terraform*
    .boto .s3cfg .passwd-s3fs .databrickscfg .comet.config .modal.toml rclone.conf kubeconfig* *.kubeconfig
    *.tfstate *.tfstate.* *.tfvars kaggle.json *.token .vault-token .secrets
""".split()  # noqa: SIM905
_PATHS = (
    *(f".config/{tool}" for tool in ("gcloud", "gh", "hub", "rclone", "sops", "doctl", "pypoetry")),
    "huggingface/stored_tokens",
    ".dvc/config.local",
)
_DATA_FILE = re.compile(
    r"(.*[._-])?(credentials?|secrets?|passwords?|api[_-]?keys?|service[_-]?account([_-]key)?)"
    r"(\.(local|dev|prod))?(\.(json|ya?ml|toml|ini|cfg|conf|txt|csv))?"
    r"|(\.|.*(auth|access|api|hf)[_-])?token(\.(json|txt))?|client_secret.*\.json|.*accesskeys\.csv"
)
"""Such words count only in the name of a file of data, since secrets.py is code."""
_PUBLIC = (".example", ".sample", ".template", ".dist", ".pub", ".py")
_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AZURE_FEDERATED_TOKEN_FILE", "KUBECONFIG", "NETRC", "PGPASSFILE", "HF_TOKEN_PATH"),
)
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[\w+/-]{4}"
    rb"|client-key-data: *\w|AGE-SECRET-KEY-1\w{20}"
)
_HEAD_BYTES = 2**16


def holds_credentials(path: Path) -> bool:
    """By its name, by a variable that points to it, or by a key in it. It may be a folder."""
    name = path.name.lower()
    is_named_so = any(fnmatch.fnmatchcase(name, pattern) for pattern in _NAMES)
    if not path.is_file():
        return is_named_so or f"{path.parent.name}/{name}" in _PATHS
    is_named_so |= f"{path.parent.name}/{name}" in _PATHS or bool(_DATA_FILE.fullmatch(name))
    if (is_named_so and not name.endswith(_PUBLIC)) or _is_pointed_to(path):
        return True
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_HEAD_BYTES)))


def _is_pointed_to(file: Path) -> bool:
    places = [place for name in _VARIABLES for place in os.environ.get(name, "").split(os.pathsep) if place]
    return any(Path(place).expanduser().resolve() == file.resolve() for place in places)


def variables_in(settings: Any) -> list[str]:
    """The names of those that env arguments come from, at any depth."""
    if type(settings) is dict and settings.keys() == {VARIABLE}:
        return [str(settings[VARIABLE])]
    items = settings.values() if type(settings) is dict else settings if type(settings) is list else ()
    return [name for item in items for name in variables_in(item)]
