"""A stand-in for the official Python image, for machines that can pull none.

It is Debian from this machine's own apt mirror, with a folder of wheels, so that an image can be
built on it with no network.
"""

import os
import platform
import shutil
import sys
import tomllib

from support.compose import ROOT, run

_ENVIRONMENT = (
    "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
    "PIP_NO_INDEX=1",
    "PIP_FIND_LINKS=/wheels",
    "PIP_BREAK_SYSTEM_PACKAGES=1",
)


def make_base_image(tag, label, scratch):
    """Whatever is built on it inherits the label. KEELMQ_BASE_IMAGE replaces the stand-in."""
    if given := os.environ.get("KEELMQ_BASE_IMAGE"):
        run("docker", "build", "--tag", tag, "--label", label, "-", input=f"FROM {given}")
        return
    assert shutil.which("debootstrap") and os.geteuid() == 0, (
        "the stand-in base image needs root and debootstrap; or set KEELMQ_BASE_IMAGE"
    )
    root = scratch / "root"
    archive = scratch / "root.tar"
    try:
        _bootstrap(root)
        _download_wheels(root)
        unneeded = [
            f"--exclude=./{folder}/*" for folder in ("var/cache", "var/lib/apt", "usr/share/doc")
        ]
        run("tar", "-C", root, *unneeded, "-cf", archive, ".")
        changes = [f"--change=ENV {variable}" for variable in _ENVIRONMENT]
        run("docker", "import", *changes, f"--change=LABEL {label}", archive, tag)
    finally:
        run("rm", "-rf", "--one-file-system", root, archive)


def _bootstrap(root):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    wanted = "Origin: Debian", f"Codename: {release}"
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()
    assert mirrors, f"apt knows no Debian mirror for {release}: run apt-get update"
    options = "--variant=minbase", "--include=python3-pip,python-is-python3"
    # It runs in a namespace, so that its mounts end with it even if it is killed.
    run("unshare", "--mount", "debootstrap", *options, release, root, mirrors[0])


def _download_wheels(root):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["build-system"]["requires"] + project["project"]["dependencies"]
    for extra in "archive", "kafka":
        needed += project["project"]["optional-dependencies"][extra]
    version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
    options = f"--python-version={version}", "--only-binary=:all:", f"--dest={root / 'wheels'}"
    run(sys.executable, "-m", "pip", "download", *options, "-c", ROOT / "constraints.txt", *needed)
