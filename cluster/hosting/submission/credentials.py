"""Where credentials are: the files that hold some, and the variables that settings take them from."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from covey.common.settings.config_file import VARIABLE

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
_WORDS = re.compile(
    r"(^|[ ._-])(credentials?|creds|secrets|secret(?=$|\.|[_-]?keys?)|passw(or)?ds?"
    r"|(api|access|private)[_-]?keys?|service[_-]?accounts?|client[_-]secret\d*)($|[ ._-]|keys?)"
)
"""These mark a folder or a data file, wherever they stand in its name. A secret_room.txt is a map."""
_LAST_WORDS = re.compile(r"(^|[ ._-])(key|token)($|\.)")
"""These mark only a data file, as in openai_key.txt."""
_DATA_FILE = re.compile(
    r"\.?[^.]*|.*\.(json|ya?ml|toml|ini|cfg|conf|properties|xml|txt|csv|pickle|pkl|dat|db|sh)"
)
_COPY = re.compile(
    r"^#|^copy of |(#|~|\.(sw[a-p]|zip|tar|t?gz|bz2|xz|7z)|[ ._~-]+(\d+|\(\d+\)"
    r"|bak|bkp?|backup|old|orig|prev|new|saved?|copy|te?mp|local|dev(elopment)?|test|staging|prod(uction)?)\d*)$"
)
"""What an editor, an archiver or a person adds to the name of a file's copy."""
_PUBLIC = (".example", ".sample", ".template", ".dist", ".pub", ".py", ".pyi")
_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AZURE_FEDERATED_TOKEN_FILE", "KUBECONFIG", "NETRC", "PGPASSFILE", "HF_TOKEN_PATH"),
)
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[\w+/-]{4}"
    rb"|client-key-data: *\w|AGE-SECRET-KEY-1\w{20}"
)
_HEAD_BYTES = 2**16


def holds_credentials(path: Path, root: Path) -> bool:
    """Judges a file or folder below `root` by its name, a variable that points to it, or a key in it.

    Of a folder such as `secrets`, only the Python source is taken to be harmless.
    """
    names = _original_names(path.name.lower())
    is_known = any(
        f"{path.parent.name}/{name}" in _PATHS or any(fnmatch.fnmatchcase(name, known) for known in _NAMES)
        for name in names
    )
    if not path.is_file():
        return is_known or (bool(_WORDS.search(names[0])) and not any(path.rglob("*.py")))
    is_among_secrets = any(_WORDS.search(folder.lower()) for folder in path.relative_to(root).parent.parts)
    is_named_so = is_known or is_among_secrets or any(map(_is_secret_data, names))
    if (is_named_so and not names[0].endswith(_PUBLIC)) or _is_pointed_to(path):
        return True
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_HEAD_BYTES)))


def _original_names(name: str) -> list[str]:
    """The name, and those of the files that it may be a copy of: `.netrc.bak~` gives `.netrc` too."""
    names = [name]
    while (shorter := _COPY.sub("", names[-1], count=1)) not in ("", names[-1]):
        names.append(shorter)
    # Vim hides its swap files behind a dot.
    return [*names, names[-1][1:]] if re.fullmatch(r"\..+\.sw[a-p]", name) else names


def _is_secret_data(name: str) -> bool:
    """As are `secrets.prod.yaml`, `token (1).json` and `db.password`, but not `key.png`."""
    telling = _original_names(Path(name).stem)[-1] if _DATA_FILE.fullmatch(name) else Path(name).suffix
    return bool(_WORDS.search(telling) or _LAST_WORDS.search(telling))


def _is_pointed_to(file: Path) -> bool:
    places = [place for name in _VARIABLES for place in os.environ.get(name, "").split(os.pathsep) if place]
    return any(Path(place).expanduser().resolve() == file.resolve() for place in places)


def variables_in(settings: Any) -> list[str]:
    """The names of the variables that env arguments come from, at any depth."""
    if type(settings) is dict and settings.keys() == {VARIABLE}:
        return [str(settings[VARIABLE])]
    items = settings.values() if type(settings) is dict else settings if type(settings) is list else ()
    return [name for item in items for name in variables_in(item)]
