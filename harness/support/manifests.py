"""deploy/kubernetes, as the real kustomize builds it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "deploy/kubernetes"
KUSTOMIZE = shutil.which("kustomize", path=ROOT / "build/kustomize/bin") or shutil.which(
    "kustomize"
)
NO_KUSTOMIZE = "kustomize is not installed: run .ci/install-kustomize"


def build(folder=MANIFESTS):
    assert KUSTOMIZE, NO_KUSTOMIZE
    done = subprocess.run([KUSTOMIZE, "build", folder], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def build_from_manual(folder, additions=0):
    """Build the kustomization of docs/kubernetes.md, with so many of the page's later additions."""
    page = (ROOT / "docs/kubernetes.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    text = "".join(blocks[: 1 + additions])
    text = text.replace("../keelmq/deploy/kubernetes", os.path.relpath(MANIFESTS, folder))
    (folder / "kustomization.yaml").write_text(text)
    return build(folder)


def of_kind(resources, *kinds):
    return {it["metadata"]["name"]: it for it in resources if it["kind"] in kinds}


def workloads(resources):
    return of_kind(resources, "StatefulSet", "Deployment")


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()
