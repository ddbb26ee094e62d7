"""The install script under a root of its own, and the units that it puts there."""

import shutil
import stat
import subprocess
import sys
import zipfile

import pytest

from support.init_hosts import Machine, contents, init

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd's tools are not installed"
)


@pytest.fixture
def root(tmp_path):
    options = "--gateway", "--console", "--archive", "/mnt/archive"
    init(tmp_path / "cluster", "--hosts", "mq0,mq1,mq2", *options)
    return tmp_path / "cluster"


@pytest.fixture
def machine(root, tmp_path):
    machine = Machine(tmp_path / "a machine")
    machine.install(root / "hosts/mq0")
    return machine


def test_only_the_daemons_group_reads_the_files(machine):
    assert stat.S_IMODE(machine.etc.stat().st_mode) == 0o750
    assert {stat.S_IMODE(path.stat().st_mode) for path in machine.etc.iterdir()} == {0o640}
    assert machine.units().keys() == {"namesrv", "broker", "gateway", "console"}


def test_a_second_run_replaces_the_certificate_and_only_the_files_that_are_named(root, machine):
    (machine.etc / "auth.toml").write_text("format = 1\n")
    before = contents(machine.etc)
    init(root, "--renew")
    assert "auth.toml, which differs" in machine.install(root / "hosts/mq0")
    renewed = (root / "hosts/mq0/certificates/0002.pem").read_bytes()
    expected = before | {"host.pem": renewed, "host.pem.previous": before["host.pem"]}
    assert contents(machine.etc) == expected

    machine.install(root / "hosts/mq0", "auth.toml")
    expected["auth.toml"] = (root / "auth.toml").read_bytes()
    assert contents(machine.etc) == expected | {"auth.toml.previous": b"format = 1\n"}


def test_a_wrong_or_partial_folder_changes_nothing(root, machine, tmp_path):
    before = contents(machine.root / "etc")
    init(tmp_path / "other", "--hosts", "mq0,mq1,mq2")
    assert "another cluster" in machine.install(tmp_path / "other/hosts/mq0", check=False)
    assert "another host's" in machine.install(root / "hosts/mq1", check=False)
    assert "named brokr.toml" in machine.install(root / "hosts/mq0", "brokr.toml", check=False)
    shutil.rmtree(root / "hosts/mq0/certificates")
    assert "whole folder" in machine.install(root / "hosts/mq0", check=False)
    assert contents(machine.root / "etc") == before


def test_a_host_without_keelmq_is_told_where_it_belongs(root, tmp_path):
    machine = Machine(tmp_path / "bare", bare=True)
    assert "opt/keelmq" in machine.install(root / "hosts/mq0", check=False)
    assert not machine.etc.exists()


@pytest.mark.slow
def test_a_host_without_keelmq_installs_the_wheel(tmp_path):
    """The wheel is a stand-in without dependencies, so that pip needs no index."""
    wheel = tmp_path / "keelmq-9-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("stand_in.py", "def main(): print('from the wheel')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: keelmq\nVersion: 9\nProvides-Extra: kafka\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nkeelmq = stand_in:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"keelmq-9.dist-info/{name}", text)
    init(tmp_path / "cluster", "--hosts", "mq0", "--gateway", "--wheel", wheel)
    machine = Machine(tmp_path / "bare", bare=True)
    machine.install(tmp_path / "cluster/hosts/mq0", PYTHON=sys.executable, PIP_NO_INDEX="1")
    assert (machine.copy / "requirements.txt").read_text().endswith(".whl[kafka]\n")
    command, _folder = machine.command("broker")
    assert subprocess.check_output(command) == b"from the wheel\n"


@needs_systemd
@pytest.mark.slow
def test_systemd_accepts_the_units_and_finds_them_hardened(machine):
    for target in "sysinit", "multi-user", "network-online":
        (machine.root / f"etc/systemd/system/{target}.target").write_text(
            "[Unit]\nDefaultDependencies=no\n"
        )
    program = machine.root / "opt/keelmq/bin/keelmq"
    program.unlink()  # A link would not lead out of the root.
    program.touch(0o755)
    names = [path.name for path in machine.units().values()]
    in_root = f"--root={machine.root}"
    verified = subprocess.run(["systemd-analyze", "verify", in_root, *names], capture_output=True)
    # An unknown key or a bad value is only a warning.
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, b"")
    # The threshold is an exposure of 2.0 out of 10. A unit without hardening has over 9.
    rate = ["systemd-analyze", "security", "--offline=true", "--threshold=20", in_root]
    subprocess.run([*rate, *names], check=True)
    subprocess.run(["systemctl", in_root, "enable", *names], check=True)
    wanted = (machine.root / "etc/systemd/system/multi-user.target.wants").iterdir()
    assert sorted(path.name for path in wanted) == sorted(names)
