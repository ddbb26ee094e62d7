"""Runs the pods of Kubernetes manifests as Docker containers, on a network of their own.

It does a kubelet's and the cluster DNS's part, for the fields that our manifests use. What it
starts comes from the manifests alone: commands, variables, users, mounts, names and probes.
"""

import base64
import http.client
import io
import json
import re
import ssl
import subprocess
import tarfile

from support.compose import OWNER_LABEL, own_name, remove_labelled, run
from support.manifests import of_kind, selects, workloads


def _expand(text, variables):
    """As in Kubernetes, `$$` is a `$`, and a reference to no earlier variable stays as it is."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda it: variables.get(it[1], it[0]) if it[1] else "$", text
    )


class Pod:
    def __init__(self, prefix, workload, ordinal):
        self.workload = workload
        self.name = f"{workload['metadata']['name']}-{ordinal}"
        self.namespace = workload["metadata"]["namespace"]
        self.docker_name = f"{prefix}-{self.name}"
        self.spec = workload["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]

    def variables(self):
        fields = {"metadata.name": self.name, "metadata.namespace": self.namespace}
        variables = {}
        for entry in self.container["env"]:
            if "value" in entry:
                variables[entry["name"]] = _expand(entry["value"], variables)
            else:
                variables[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return variables

    def dns_names(self, services):
        """A pod has a name of its own only in its StatefulSet's headless Service.

        Docker's aliases cannot wait for readiness, so such a Service must not either.
        """
        for name, service in services.items():
            if selects(service["spec"]["selector"], self.workload):
                domain = f"{name}.{service['metadata']['namespace']}.svc"
                yield domain
                if (
                    self.workload["spec"].get("serviceName") == name
                    and service["spec"].get("clusterIP") == "None"
                    and service["spec"].get("publishNotReadyAddresses")
                ):
                    yield f"{self.name}.{domain}"

    def inspect(self):
        return json.loads(run("docker", "inspect", self.docker_name))[0]

    def ip(self):
        (network,) = self.inspect()["NetworkSettings"]["Networks"].values()
        return network["IPAddress"]

    def passes(self, probe_name):
        """A kubelet asks at the pod's IP address, with no token, and verifies no certificate."""
        probe = self.container[probe_name]
        request = probe["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        if not (ip := self.ip()):
            return False
        target = ip, ports[request["port"]]
        if request["scheme"] == "HTTPS":
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
            link = http.client.HTTPSConnection(
                *target, timeout=probe["timeoutSeconds"], context=tls
            )
        else:
            link = http.client.HTTPConnection(*target, timeout=probe["timeoutSeconds"])
        try:
            link.request("GET", request["path"])
            return 200 <= link.getresponse().status < 400
        except (OSError, http.client.HTTPException):
            return False
        finally:
            link.close()

    def delete(self):
        """Stop it within its grace period, and return its exit code. Its claims are kept."""
        run(
            "docker",
            "stop",
            "-t",
            str(self.spec["terminationGracePeriodSeconds"]),
            self.docker_name,
        )
        code = self.inspect()["State"]["ExitCode"]
        run("docker", "rm", self.docker_name)
        return code


class Pods:
    """Owns the network, the volumes and the containers. `by_name` has the pods that are wanted."""

    def __init__(self, image, secret):
        self.by_name = {}
        self._image = image
        self._secret = secret
        self._name = own_name()
        self._label = f"--label={OWNER_LABEL}={self._name}"
        # The containers resolve each other's names, and no others.
        self._placement = self._label, f"--network={self._name}", "--dns=127.0.0.1"
        self._services = {}
        self._volumes = set()
        run("docker", "network", "create", self._label, self._name)

    def apply(self, resources):
        """Return the pods that are new. Changes to the others apply at their next start."""
        self._services = of_kind(resources, "Service")
        wanted = (
            Pod(self._name, workload, ordinal)
            for workload in workloads(resources).values()
            for ordinal in range(workload["spec"]["replicas"])
        )
        earlier = self.by_name
        self.by_name = {pod.name: pod for pod in wanted}
        return [pod for name, pod in self.by_name.items() if name not in earlier]

    def start(self, pod):
        variables = pod.variables()
        user = pod.spec["securityContext"]
        limits = pod.container["securityContext"]
        options = [f"--user={user['runAsUser']}:{user['runAsGroup']}", f"--hostname={pod.name}"]
        options += [f"--group-add={user['fsGroup']}", "--restart=always"]
        options += [f"--cap-drop={name}" for name in limits["capabilities"]["drop"]]
        if limits["readOnlyRootFilesystem"]:
            options.append("--read-only")
        if not limits["allowPrivilegeEscalation"]:
            options.append("--security-opt=no-new-privileges")
        options += [f"--env={name}={value}" for name, value in variables.items()]
        options += [f"--network-alias={name}" for name in pod.dns_names(self._services)]
        for mount in pod.container["volumeMounts"]:
            source = self._volume(pod, mount["name"])
            flags = "ro,nocopy" if mount.get("readOnly") else "nocopy"
            options.append(f"--volume={source}:{mount['mountPath']}:{flags}")
        command = pod.container.get("command", [])
        words = [_expand(word, variables) for word in command + pod.container.get("args", [])]
        if command:
            options.append(f"--entrypoint={words.pop(0)}")
        name = f"--name={pod.docker_name}"
        run("docker", "run", "--detach", name, *self._placement, *options, self._image, *words)

    def delete_claim(self, pod, name):
        volume = f"{pod.docker_name}-{name}"
        run("docker", "volume", "rm", volume)
        self._volumes.remove(volume)

    def run_client(self, program, variables):
        """Run Python on the pods' network, as an application's pod would."""
        options = [f"--env={name}={value}" for name, value in variables.items()]
        options += ["--rm", "--interactive", "--entrypoint=python", *self._placement]
        return run("docker", "run", *options, self._image, "-", input=program)

    def close(self):
        try:
            for pod in self.by_name.values():  # pytest shows this after a failure.
                subprocess.run(["docker", "logs", "--tail=20", pod.docker_name], timeout=60)
        finally:
            remove_labelled(self._label.removeprefix("--label="))

    def _volume(self, pod, name):
        claims = pod.workload["spec"].get("volumeClaimTemplates", [])
        if name in (claim["metadata"]["name"] for claim in claims):
            volume, files, mode = f"{pod.docker_name}-{name}", {}, 0
        else:
            (source,) = (it["secret"] for it in pod.spec["volumes"] if it["name"] == name)
            wanted = {"name": source["secretName"], "namespace": pod.namespace}
            assert self._secret["metadata"] == wanted
            data = self._secret["data"]
            files = {it["path"]: base64.b64decode(data[it["key"]]) for it in source["items"]}
            volume = f"{self._name}-{pod.workload['metadata']['name']}-{name}"
            mode = source["defaultMode"]
        if volume not in self._volumes:
            self._fill(volume, pod, files, mode)
            self._volumes.add(volume)
        return volume

    def _fill(self, volume, pod, files, mode):
        """The volume and its files are root's, and of the pod's fsGroup."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path, content in {".": None, **files}.items():
                entry = tarfile.TarInfo(path)
                entry.gid = pod.spec["securityContext"]["fsGroup"]
                if content is None:
                    entry.type = tarfile.DIRTYPE
                    entry.mode = 0o2770
                else:
                    entry.size = len(content)
                    entry.mode = mode
                archive.addfile(entry, io.BytesIO(content or b""))
        run("docker", "volume", "create", self._label, volume)
        options = "--rm", "--interactive", "--network=none", "--user=0", "--entrypoint=tar"
        command = "docker", "run", *options, self._label, f"--volume={volume}:/volume", self._image
        subprocess.run(
            [*command, "-xf", "-", "-C", "/volume"],
            input=packed.getvalue(),
            check=True,
            timeout=600,
        )
