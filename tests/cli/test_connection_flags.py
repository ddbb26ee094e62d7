"""`--token-file`, `--tls` and `--tls-ca`, on the commands that are a cluster's clients."""

import os
import shlex

import pytest
import trustme
from typer.testing import CliRunner

from keelmq.cli import connection
from keelmq.cli.main import build_app
from support.credentials import Credentials

CLIENT_COMMANDS = [
    "produce t /dev/null",
    "consume t",
    "bench",
    "topic create t",
    "topic list",
    "topic describe t",
    "topic update t --queues 2",
    "topic delete t --yes",
    "group list",
    "group describe g",
    "group reset g --to latest",
    "group skip g --topic t --queue 0",
    "group delete g --yes",
    "message get some-id",
    "message find",
    "dlq list g",
    "dlq resend g --yes",
    "dlq dismiss g --yes",
    "retry list g",
    "retry now g",
    "delayed list",
    "delayed cancel h",
    "transaction list",
    "cluster status",
    "cluster transfer a 1",
    "cluster promote a 1",
    "cluster drain a",
    "cluster trim a --yes",
]


class Connecting(Exception):
    """Ends a command at its call of `connect`, and carries the arguments."""


@pytest.fixture
def connect_arguments(monkeypatch):
    def connect(namesrv, *, token, tls):
        raise Connecting(namesrv, token, tls)

    def run(command, *flags):
        arguments = [*shlex.split(command), "--namesrv=127.0.0.1:1", *flags]
        with pytest.raises(Connecting) as caught:
            CliRunner().invoke(build_app(arguments[:1]), arguments, catch_exceptions=False)
        return caught.value.args

    monkeypatch.setattr(connection, "connect", connect)
    monkeypatch.setattr(connection, "log_to_stderr", lambda level: None)
    return run


@pytest.mark.parametrize("command", CLIENT_COMMANDS)
def test_the_flags_reach_connect_as_arguments(connect_arguments, tmp_path, command):
    (tmp_path / "token").write_text("secret\n")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    variables = dict(os.environ)

    assert connect_arguments(command) == ("127.0.0.1:1", None, None)
    flags = f"--token-file={tmp_path}/token", "--tls"
    assert connect_arguments(command, *flags) == ("127.0.0.1:1", "secret", True)
    _namesrv, _token, context = connect_arguments(command, f"--tls-ca={tmp_path}/ca.pem", "--tls")
    assert len(context.get_ca_certs()) == 1
    assert dict(os.environ) == variables


@pytest.mark.slow
def test_a_flag_overrides_its_variables_and_leaves_the_others(processes, tmp_path):
    credentials = Credentials(tmp_path, tls=True)
    processes.namesrv(**credentials.namesrv())
    processes.broker(**credentials.broker())
    good = credentials.env()

    wrong_token = good | {"KEELMQ_TOKEN": "wrong", "KEELMQ_TOKEN_FILE": "missing"}
    processes.run("topic", "list", "--token-file", credentials.token_file("root"), env=wrong_token)
    wrong_tls = good | {"KEELMQ_TLS": "0", "KEELMQ_TLS_CA": "missing"}
    processes.run("topic", "list", "--tls-ca", f"{credentials.ca_file}\r", env=wrong_tls)
    assert "not trusted" in processes.fails("topic", "list", "--tls", env=good)


def test_a_missing_file_is_named(processes):
    error = processes.fails("topic", "list", "--token-file=missing")
    assert "cannot read the token file missing: No such file" in error
    error = processes.fails("topic", "list", "--tls-ca=missing")
    assert "cannot load missing: No such file" in error
