"""The steps that are left to the operator, as commands to paste. None holds a secret."""

import shlex
from pathlib import Path
from typing import NamedTuple

from keelmq.cli.commands.init.plan import BROKER_GROUP, Host, Plan


class Step(NamedTuple):
    purpose: str
    commands: list[str]


def after_create(root: Path, plan: Plan, app: list[str], has_wheel: bool) -> list[Step]:
    if plan.namespace is not None:
        create = f"kubectl create namespace {plan.namespace}"
        return [
            Step("Store the Secret", [create, _apply(root, "secrets/0001.yaml")]),
            Step(
                "Apply deploy/kubernetes, through a kustomization that names your image and "
                f"the namespace {plan.namespace}",
                ["kubectl apply --kustomize YOUR_FOLDER"],
            ),
            Step(f"Give an application the token and ca.pem in {root / 'clients/app'}", []),
        ]
    topic = app[0].replace("*", "events")
    return [
        *_preparations(plan, has_wheel),
        _install("Copy each host its folder, and install it", root, plan.founders),
        Step(
            "See the cluster, and create a topic",
            [_source(root, "admin"), "keelmq cluster status", f"keelmq topic create {topic}"],
        ),
        Step(
            f"Send as the application, which may use the topics and groups {', '.join(app)}",
            [_source(root, "app"), f"echo hello | keelmq produce {topic}"],
        ),
    ]


def after_add(root: Path, plan: Plan, hosts: list[Host], has_wheel: bool) -> list[Step]:
    additions = [
        shlex.join(["keelmq", "cluster", "add", BROKER_GROUP, str(it.id), it.address("broker")])
        for it in hosts
    ]
    return [
        *_preparations(plan, has_wheel),
        _install("Copy each new host its folder, and install it", root, hosts),
        Step("Add it to the Raft group", [_source(root, "admin"), *additions]),
    ]


def after_renew(root: Path, hosts: list[Host], files: list[str]) -> list[Step]:
    effect = "The daemons read the new certificate without a restart, and clients need no change"
    if not hosts:
        return [Step(f"Replace the Secret. {effect}", [_apply(root, files[0])])]
    return [_install(f"Copy and install each folder again. {effect}", root, hosts)]


def _preparations(plan: Plan, has_wheel: bool) -> list[Step]:
    steps = []
    if not has_wheel:
        extra = ", with the extra `kafka`" if plan.gateway else ""
        steps.append(f"Install KeelMQ in the virtual environment /opt/keelmq of each host{extra}")
    if plan.archive_is_folder:
        steps.append(f"Mount {plan.archive} on each host, for the user keelmq to write")
    elif plan.archive:
        steps.append(
            "Put the bucket's credentials in /etc/keelmq/broker.env on each host, for root alone"
            + ("" if has_wheel else ", and install the extra `archive`")
        )
    return [Step(purpose, []) for purpose in steps]


def _install(purpose: str, root: Path, hosts: list[Host]) -> Step:
    commands = []
    for host in hosts:
        target = f"[{host.name}]:" if ":" in host.name else f"{host.name}:"
        commands.append(
            f"scp -r {_path(root, f'hosts/{host.folder_name}')} {shlex.quote(target)} && "
            f"ssh -t {host.name} sudo sh {host.folder_name}/install"
        )
    return Step(purpose, commands)


def _source(root: Path, client: str) -> str:
    return f". {_path(root, f'clients/{client}/env')}"


def _apply(root: Path, secret: str) -> str:
    return f"kubectl apply --server-side --filename {_path(root, secret)}"


def _path(root: Path, name: str) -> str:
    """With its `./`, no program takes a path for an option or a host."""
    return shlex.quote(str(root / name) if root.is_absolute() else f"./{root / name}")
