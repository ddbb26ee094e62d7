"""The install script of `keelmq init` as root in a container, which has all but systemd."""

import os

import pytest

from support.compose import run
from support.init_hosts import init

if not os.environ.get("TEST_COMPOSE"):
    pytest.skip("this needs Docker: run `make test-compose`", allow_module_level=True)

SCRIPT = r"""
userdel keelmq
mkdir -p /opt/keelmq/bin
ln -s "$(command -v keelmq)" /opt/keelmq/bin/
printf '#!/bin/sh\necho "$@" >> /calls\n' > /usr/local/bin/systemctl
chmod +x /usr/local/bin/systemctl
sh /copy/install > /dev/null
sh /copy/install > /dev/null
sort -u /calls
cd /etc/keelmq
stat -c '%U:%G %a' . * | sort -u
setpriv --reuid=keelmq --regid=keelmq --clear-groups cat host.pem cluster.token > /dev/null
"""


@pytest.mark.timeout(1200)
def test_it_adds_the_user_who_can_read_but_not_change_the_files(image, tmp_path):
    init(tmp_path, "--hosts", "mq0,mq1,mq2")
    options = "--rm", "--network=none", "--user=0", f"--volume={tmp_path}/hosts/mq0:/copy:ro"
    output = run("docker", "run", *options, "--entrypoint=sh", image, "-ec", SCRIPT)
    assert output.splitlines() == [
        "daemon-reload",
        "enable --now keelmq@broker.service keelmq@namesrv.service",
        "root:keelmq 640",
        "root:keelmq 750",
    ]
