"""deploy/kubernetes against the API's schemas. tests/compose/test_pods.py runs its pods."""

import base64
import os

import kubernetes_validate
import pytest
import yaml

from support.init_hosts import init
from support.manifests import (
    KUSTOMIZE,
    MANIFESTS,
    NO_KUSTOMIZE,
    build,
    build_from_manual,
    of_kind,
    selects,
    workloads,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not KUSTOMIZE and not os.environ.get("REQUIRE_KUSTOMIZE"), reason=NO_KUSTOMIZE
    ),
]


@pytest.fixture(scope="module")
def resources():
    return build()


@pytest.fixture
def secret(tmp_path):
    init(tmp_path / "cluster", "--kubernetes", "keelmq")
    return yaml.safe_load((tmp_path / "cluster/secrets/0001.yaml").read_text())


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_schemas_accept_every_resource(resources, secret, version):
    for resource in (*resources, secret):
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_the_schemas_refuse_a_misspelt_field():
    broker = workloads(build(MANIFESTS / "base"))["broker-a"]
    broker["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(broker, "1.37", strict=True)


def test_each_selector_picks_its_own_workload_only(resources):
    everything = workloads(resources)
    assert everything.keys() == {"namesrv", "broker-a", "gateway", "console"}
    for resource in resources:
        selector = resource["spec"]["selector"]
        labels = selector.get("matchLabels", selector)
        picked = [name for name, workload in everything.items() if selects(labels, workload)]
        assert picked == [resource["metadata"]["name"]]
    for name, service in of_kind(resources, "Service").items():
        (container,) = everything[name]["spec"]["template"]["spec"]["containers"]
        ports = [port["containerPort"] for port in container["ports"]]
        assert [port["port"] for port in service["spec"]["ports"]] == ports


def test_brokers_start_together_and_are_evicted_one_at_a_time(resources):
    assert workloads(resources)["broker-a"]["spec"]["podManagementPolicy"] == "Parallel"
    assert of_kind(resources, "PodDisruptionBudget")["broker-a"]["spec"]["maxUnavailable"] == 1


def test_a_pod_gets_only_the_secrets_that_it_needs(resources, secret):
    assert secret["data"].keys() == {"auth.toml", "ca.pem", "cluster.token", "host.pem"}
    holders = set()
    for name, workload in workloads(resources).items():
        pod = workload["spec"]["template"]["spec"]
        keys = {item["key"] for item in pod["volumes"][0]["secret"]["items"]}
        values = [entry.get("value", "") for entry in pod["containers"][0]["env"]]
        assert keys == {os.path.basename(it) for it in values if it.startswith("/etc/keelmq/")}
        if "cluster.token" in keys:
            holders.add(name)
    assert holders == {"broker-a", "gateway"}


def test_a_renewed_secret_has_a_new_certificate_and_the_present_tokens(secret, tmp_path):
    root = tmp_path / "cluster"
    with (root / "auth.toml").open("a") as auth:
        auth.write("# A change.\n")
    assert "secrets/0002.yaml" in init(root, "--renew")
    renewed = yaml.safe_load((root / "secrets/0002.yaml").read_text())["data"]
    changed = {key for key, value in secret["data"].items() if renewed[key] != value}
    assert changed == {"auth.toml", "host.pem"}
    assert base64.b64decode(renewed["auth.toml"]) == (root / "auth.toml").read_bytes()


def test_the_manual_s_kustomization_sets_the_namespace_the_image_and_the_size(tmp_path):
    resources = build_from_manual(tmp_path, additions=2)
    assert {it["metadata"]["namespace"] for it in resources} == {"messaging"}
    pods = [it["spec"]["template"]["spec"] for it in workloads(resources).values()]
    assert {pod["containers"][0]["image"] for pod in pods} == {"registry.example.com/keelmq:0.2.0"}
    assert workloads(resources)["broker-a"]["spec"]["replicas"] == 5
