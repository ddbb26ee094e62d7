"""A new cluster's tokens, and the files that its clients need."""

import json
import os
import shlex
from pathlib import Path

from keelmq.cli.commands.init.new_files import Files, within
from keelmq.daemon.auth.auth_file import AUTH_FORMAT
from keelmq.daemon.auth.rights import hash_of
from keelmq.protocol.rpc.token_file import new_token


def access_files(root: Path, namesrv: list[str], ca_pem: bytes, app: list[str]) -> Files:
    everything = ["*"]
    rights: dict[str, dict[str, bool | list[str]]] = {
        "cluster": {"cluster": True},
        "admin": dict.fromkeys(("admin", "produce", "consume", "groups"), everything),
        "app": dict.fromkeys(("produce", "consume", "groups"), app),
        # Metrics show a topic or a group only to a token that has a right on it.
        "monitoring": dict.fromkeys(("consume", "groups"), everything),
    }
    files: Files = {}
    auth = f"format = {AUTH_FORMAT}\n"
    for name, granted in rights.items():
        token = new_token()
        auth += f'\n[tokens.{name}]\nsha256 = "{hash_of(token)}"\n'
        auth += "".join(f"{right} = {json.dumps(value)}\n" for right, value in granted.items())
        if name == "cluster":
            files["cluster.token"] = f"{token}\n"
        else:
            folder = f"clients/{name}"
            env = _env(namesrv, token, root.absolute() / folder / "ca.pem")
            files |= within(folder, {"token": f"{token}\n", "ca.pem": ca_pem, "env": env})
    return files | {"auth.toml": auth}


def _env(namesrv: list[str], token: str, ca: Path) -> bytes:
    return os.fsencode(
        f"export KEELMQ_NAMESRV={shlex.quote(','.join(namesrv))}\n"
        f"export KEELMQ_TOKEN={token}\n"
        "# If you move ca.pem, change this path.\n"
        f"export KEELMQ_TLS_CA={shlex.quote(str(ca))}\n"
    )
