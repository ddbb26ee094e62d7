"""The Secret that the manifests in deploy/kubernetes mount."""

import base64
from collections.abc import Mapping

from keelmq.cli.commands.init.plan import BROKER_GROUP


def certificate_names(namespace: str) -> list[str]:
    """Wildcards cover the pods that are added later, and `localhost` a forwarded port."""
    pods = [f"*.{service}.{namespace}.svc" for service in (BROKER_GROUP, "namesrv", "gateway")]
    return [*pods, f"gateway.{namespace}.svc", f"console.{namespace}.svc", "localhost"]


def secret(namespace: str, files: Mapping[str, bytes]) -> str:
    lines = [
        "apiVersion: v1",
        "kind: Secret",
        "metadata:",
        "  name: keelmq",
        f'  namespace: "{namespace}"',
        "type: Opaque",
        "data:",
        *(f"  {name}: {base64.b64encode(content).decode()}" for name, content in files.items()),
    ]
    return "\n".join(lines) + "\n"
