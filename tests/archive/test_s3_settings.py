"""Bad values of `--archive` and `--topic-retention`, and the wording of a store's errors."""

import json

import pytest

from keelmq.broker.settings import BrokerSettings
from keelmq.broker.store.archive.cloud import _cause_of
from keelmq.cli.daemon.settings import load_settings
from keelmq.client import InvalidArgument
from support.s3 import client_variables


@pytest.fixture(params=["flag", "variable", "file"])
def load(request, tmp_path):
    def load(name, value):
        flags = {"data": str(tmp_path)}
        if request.param == "flag":
            return load_settings(BrokerSettings, flags | {name: value}, {})
        if request.param == "variable":
            return load_settings(BrokerSettings, flags, {f"KEELMQ_{name.upper()}": value})
        config = tmp_path / "broker.toml"
        config.write_text(f"{name} = {json.dumps(value)}")
        return load_settings(BrokerSettings, flags, {}, str(config))

    return load


@pytest.mark.parametrize(
    "archive",
    [
        "s3://key:hunter2@bucket/prefix",
        "s3://bucket/prefix?secret=hunter2",
        "s3:/key:hunter2@bucket",
        "https://key:hunter2@localhost/bucket",
        "file:///srv/hunter2",
        "file:/srv/hunter2",
        "s3://",
        "s3:bucket",
        "s3://bucket//prefix",
        "s3://bucket/a/../b",
        "folder\x1b[2J",
        "~no-such-user-hunter2/archive",
    ],
)
def test_a_bad_archive_is_refused_and_not_repeated(load, archive):
    with pytest.raises(InvalidArgument, match=r"(?i)archive.*write") as refusal:
        load("archive", archive)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("value", ['["s3://key:hunter2@bucket"]', '{key = "hunter2"}', "7", '""'])
def test_an_archive_that_is_not_text_is_not_repeated(tmp_path, value):
    config = tmp_path / "broker.toml"
    config.write_text(f'data = "data"\narchive = {value}')
    with pytest.raises(InvalidArgument, match="write a folder") as refusal:
        load_settings(BrokerSettings, {}, {}, str(config))
    assert "hunter2" not in str(refusal.value)


def test_good_archives(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert load("archive", "~/old").archive == "/home/someone/old"
    for archive in "s3://b", "gs://b.c/p/", "az://b/.p/q=1", "old", "/srv/a:b":
        assert load("archive", archive).archive == archive


@pytest.mark.parametrize("value", ["30", "0s", "-1d", "never", "nan", "1e400d", "9" * 20 + "d"])
def test_a_bad_retention_is_refused(load, value):
    with pytest.raises(InvalidArgument, match=r"(?i)topic.retention.*is not a retention"):
        load("topic_retention", value)


def test_good_retentions(load):
    assert load("topic_retention", "365d").topic_retention_ms == 365 * 86_400_000
    assert load("topic_retention", "Forever").topic_retention == "forever"


@pytest.mark.slow
def test_a_broker_that_cannot_open_its_archive_says_why_and_makes_no_folder(processes, tmp_path):
    def refusal(archive, **options):
        flags = "--data", tmp_path / "data", "--listen", "127.0.0.1:0", "--archive", archive
        env = client_variables(processes.dead_address)
        return processes.fails("broker", *flags, env=env, **options)

    without_obstore = "import sys; sys.modules['obstore'] = None"
    assert 'pip install "keelmq[archive]"' in refusal("s3://b/p", prelude=without_obstore)
    said = refusal("s3://key:hunter2@b/p")
    assert "--archive" in said
    assert "hunter2" not in said
    assert not (tmp_path / "data").exists()


# These are written in obstore's manner. To provoke them, a client would have to leave loopback.
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "Generic S3 error: Error performing PUT http://169.254.169.254/latest/api/token in 5s"
            " - HTTP error: error sending request",
            "it needs credentials, and none could be had",
        ),
        (
            "Generic GCS error: Error performing token request: Server returned non-2xx status"
            " code: 400 Bad Request: hunter2",
            "it needs credentials, and none could be had",
        ),
        (
            "Error performing GET https://b.example/credentials/a?sig=hunter2 - dns error",
            "its host's name was not found",
        ),
        (
            "Received redirect without LOCATION, this normally indicates an incorrectly configured"
            " region",
            "the bucket is in another region: set AWS_REGION",
        ),
        ("hunter2", "its answer was not understood"),
    ],
)
def test_only_known_words_of_an_error_are_passed_on(text, cause):
    assert _cause_of(text) == cause
