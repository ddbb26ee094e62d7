"""What `keelmq init` writes, and what it refuses."""

import errno
import fcntl
import json
import os
import re
import shutil
import ssl
import stat
import subprocess
import tomllib
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from keelmq.broker.settings import BrokerSettings
from keelmq.console.settings import ConsoleSettings
from keelmq.gateway.settings import GatewaySettings
from keelmq.namesrv.settings import NameServerSettings
from keelmq.protocol.errors import InvalidArgument
from support.init_hosts import contents, init, sourced

HOSTS = "--hosts", "mq0,MQ1.example.com,2001:db8::2"
ALIASES = "--alias", "mq0=192.0.2.1", "--alias", "mq.example.com"


@pytest.fixture
def root(tmp_path):
    init(tmp_path / "cluster", *HOSTS, *ALIASES, "--gateway", "--console")
    return tmp_path / "cluster"


def handshake(ca, certificate, name):
    """Both ends are in memory, so no name is looked up."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate)
    client = ssl.create_default_context(cafile=ca)
    client.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialing = client.wrap_bio(down, up, server_hostname=name)
    for end in dialing, server.wrap_bio(up, down, server_side=True):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    dialing.do_handshake()


def config(root, host, daemon):
    return tomllib.loads((root / "hosts" / host / f"{daemon}.toml").read_text())


def test_strict_verification_accepts_each_certificate_for_its_own_names_only(root):
    names = {
        "mq0": ["mq0", "192.0.2.1"],
        "mq1.example.com": ["mq1.example.com"],
        "2001_db8__2": ["2001:db8::2"],
    }
    ca = root / "clients/app/ca.pem"
    for host in names:
        certificate = root / "hosts" / host / "certificates/0001.pem"
        for name in (*names[host], "mq.example.com"):
            handshake(ca, certificate, name)
        for name in (name for other in names.keys() - {host} for name in names[other]):
            with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
                handshake(ca, certificate, name)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_openssl_accepts_the_certificates_strictly(root):
    verify = ["openssl", "verify", "-x509_strict", "-CAfile", root / "authority/ca.pem"]
    verify += ["-purpose", "sslserver", "-verify_hostname", "mq0", "-verify_ip", "192.0.2.1"]
    assert subprocess.run([*verify, root / "hosts/mq0/certificates/0001.pem"]).returncode == 0
    assert subprocess.run([*verify, root / "hosts/2001_db8__2/certificates/0001.pem"]).returncode


def test_the_daemons_take_their_files(root):
    broker = BrokerSettings(data="data", **config(root, "mq1.example.com", "broker"))
    broker.check_broker_group()
    assert (broker.id, broker.advertise) == (1, ["mq1.example.com:10911"])
    assert broker.peers == ["0=mq0:10911", "1=mq1.example.com:10911", "2=[2001:db8::2]:10911"]
    assert broker.listen == "0.0.0.0:10911"
    assert NameServerSettings(**config(root, "2001_db8__2", "namesrv")).listen == (
        "[2001:db8::2]:9876"
    )
    assert GatewaySettings(**config(root, "mq0", "gateway")).advertise == ["mq0:9092"]
    console = ConsoleSettings(**config(root, "mq0", "console"))
    assert console.allowed_hosts == ["mq0", "192.0.2.1", "mq.example.com"]


def test_one_host_gets_a_lone_broker_and_no_optional_daemon(tmp_path):
    init(tmp_path, "--hosts", "localhost", "--archive", "s3://bucket/prefix")
    broker = BrokerSettings(data="data", **config(tmp_path, "localhost", "broker"))
    assert (broker.replication, broker.listen) == ("none", "localhost:10911")
    assert broker.archive == "s3://bucket/prefix"
    units = {path.name for path in tmp_path.glob("hosts/localhost/*.service")}
    assert units == {"keelmq@broker.service", "keelmq@namesrv.service"}
    with pytest.raises(InvalidArgument, match="lone broker"):
        init(tmp_path, "--add", "127.0.0.2")


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_secrets_stay_private_and_reach_only_those_who_need_them(tmp_path, output):
    root = tmp_path / "cluster"
    usual = os.umask(0)
    try:
        printed = init(root, *HOSTS, *output)
        printed += init(root, "--add", "mq3", *output) + init(root, "--renew", *output)
    finally:
        os.umask(usual)
    for path in (root, *root.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path

    holders = {}
    for name, content in contents(root).items():
        for secret in re.findall(r"kmq_\w+|(?<=PRIVATE KEY-----\n)[^-]+", content.decode()):
            assert secret.split()[-1] not in printed
            holders.setdefault(secret, set()).add("/".join(name.split("/")[:2]))
    hosts = [f"hosts/{name}" for name in ("mq0", "mq1.example.com", "2001_db8__2", "mq3")]
    expected = [["authority/ca.key"], sorted(["cluster.token", *hosts])]
    expected += [[f"clients/{name}"] for name in ("admin", "app", "monitoring")]
    expected += [[host] for host in hosts] * 2
    assert sorted(map(sorted, holders.values())) == sorted(expected)


def test_an_odd_folder_name_stays_text(tmp_path):
    root = tmp_path / "it's $HOME\x1b[2J"
    assert "\x1b" not in init(root, *HOSTS)
    assert sourced(root / "clients/app/env") == {
        "KEELMQ_NAMESRV": "mq0:9876,mq1.example.com:9876,[2001:db8::2]:9876",
        "KEELMQ_TOKEN": (root / "clients/app/token").read_text().strip(),
        "KEELMQ_TLS_CA": str(root / "clients/app/ca.pem"),
    }


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--hosts=", "is empty"),
        ("--hosts=a,,b", "is empty"),
        ("--hosts=a,b", "lists 2"),
        ("--hosts=a,b,c,d,e,f,g,h,i,j", "lists 10"),
        ("--hosts=a,b,A", "a twice"),
        ("--hosts=::2,[0::2],::3", "::2 twice"),
        ("--hosts=a:10911,b,c", "no scheme or port"),
        ("--hosts=../a,b,c", "'../a' is not a host"),
        ("--hosts=-a,b,c", "is not a host"),
        ("--hosts=a;b;c", "commas between hosts"),
        ("--hosts=*.a,b,c", "is not a host"),
        ("--hosts=bücher,b,c", "is not a host"),
        ("--hosts=10.0.0.256,b,c", "is not a host"),
        (f"--hosts={'a' * 64},b,c", "is not a host"),
        ("--hosts=0.0.0.0,b,c", "not an address at which"),
        ("--hosts=fe80::1%eth0,b,c", "not an address at which"),
        ("--hosts=localhost,b,c", "loopback"),
        ("--hosts=a --alias=b=c", "not in the list"),
        ("--hosts=a --alias=a=", "is empty"),
        ("--hosts=a --app=a/b", "not a pattern"),
        ("--hosts=a --archive=relative", "whole path"),
        ("--hosts=a --archive=/mnt/%h", "whole path"),
        ("--hosts=a --archive=/home/archive", "hide /home"),
        ("--hosts=a --archive=s3://key:secret@bucket", "environment variables"),
        ("--hosts=a --wheel=other.whl", "keelmq-"),
        ("--kubernetes=Big", "not a namespace"),
        ("--kubernetes=mq --alias=a=b", "share one certificate"),
        ("--kubernetes=mq --gateway", "does not go with"),
        ("--hosts=a --renew", "give one of"),
        ("", "give one of"),
        ("--renew", "no cluster.json"),
        ("--add=a", "no cluster.json"),
    ],
)
def test_bad_input_gets_a_clear_error_and_writes_nothing(tmp_path, arguments, error):
    with pytest.raises(InvalidArgument, match=error):
        init(tmp_path / "cluster", *arguments.split())
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_left_alone(root):
    (root / "hosts/mq4").mkdir()
    (root / "hosts/mq4/broker.toml").write_text("mine")
    before = contents(root)
    for arguments, error in [
        ((root, *HOSTS), "has a cluster"),
        ((root / "hosts", *HOSTS), "not an empty folder"),
        ((root / "auth.toml", *HOSTS), "not an empty folder"),
        ((root, "--add", "mq0"), "mq0 twice"),
        ((root, "--add", "mq3,mq4"), "broker.toml exists"),
    ]:
        with pytest.raises(InvalidArgument, match=error):
            init(*arguments)
        assert contents(root) == before
    assert not (root / "hosts/mq3").exists()


@pytest.mark.parametrize("task", [HOSTS, ("--add", "mq3"), ("--renew",)], ids=lambda it: it[0])
def test_a_failure_at_any_write_leaves_everything_as_it_was(root, monkeypatch, task):
    target = root / "other" if task == HOSTS else root
    before = contents(root), set(root.rglob("*"))
    room = 0

    def fsync(_descriptor):
        nonlocal room
        room -= 1
        if room < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for writes in range(0, 200, 9 if task == HOSTS else 2):
        room = writes
        try:
            init(target, *task)
            break
        except OSError:
            assert (contents(root), set(root.rglob("*"))) == before
    assert 0 < writes < 100


def test_added_hosts_join_with_the_next_ids_and_the_present_tokens(root):
    with (root / "auth.toml").open("a") as auth:
        auth.write(f'[tokens.later]\nsha256 = "{"0" * 64}"\nproduce = ["later"]\n')
    before = contents(root)
    init(root, "--add", "mq3")
    printed = init(root, "--add", "mq4,mq5", "--alias", "mq5=192.0.2.5")
    assert "keelmq cluster add broker-a 5 mq5:10911" in printed
    assert before.items() < contents(root).items()
    broker = config(root, "mq5", "broker")
    assert (broker["id"], broker["join"], "peers" in broker) == (5, True, False)
    assert broker["namesrv"] == config(root, "mq0", "broker")["namesrv"]
    daemons = {path.stem for path in root.glob("hosts/mq5/*.toml")}
    assert daemons == {"auth", "broker", "console", "gateway"}
    assert "later" in config(root, "mq5", "auth")["tokens"]
    for name in "mq5", "192.0.2.5", "mq.example.com":
        handshake(root / "clients/app/ca.pem", root / "hosts/mq5/certificates/0001.pem", name)


def test_a_renewal_only_adds_certificates(root):
    before = contents(root)
    report = json.loads(init(root, "--renew", "--days", "30", "--json"))
    after = contents(root)
    assert before.items() < after.items()
    assert after.keys() - before.keys() == set(report["files"])
    assert len(report["files"]) == 3
    renewed = root / "hosts/mq0/certificates/0002.pem"
    handshake(root / "clients/app/ca.pem", renewed, "192.0.2.1")
    expiry = x509.load_pem_x509_certificate(renewed.read_bytes()).not_valid_after_utc
    assert round((expiry - datetime.now(UTC)) / timedelta(days=1)) == 30
    assert report["certificates_expire"] == f"{expiry:%Y-%m-%d}"


@pytest.mark.parametrize(
    "name",
    ["cluster.json", "hosts/mq0/host.json", "authority/ca.key", "auth.toml", "cluster.token"],
)
def test_a_damaged_file_is_named(root, name):
    (root / name).write_text("some damage")
    with pytest.raises(InvalidArgument, match=name.split("/")[-1]):
        init(root, "--renew")


def test_another_authority_s_key_signs_nothing(root, tmp_path):
    init(tmp_path / "other", "--hosts", "a")
    shutil.copy(tmp_path / "other/authority/ca.key", root / "authority")
    with pytest.raises(InvalidArgument, match="not the key of"):
        init(root, "--renew")


def test_two_runs_do_not_work_in_one_folder(root):
    with (root / "cluster.json").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(InvalidArgument, match="another `keelmq init`"):
            init(root, "--add", "mq3")


@pytest.mark.slow
def test_without_its_extra_it_names_it(processes):
    prelude = "import sys; sys.modules['cryptography'] = None"
    error = processes.fails("init", "cluster", *HOSTS, prelude=prelude)
    assert 'pip install "keelmq[init]"' in error
