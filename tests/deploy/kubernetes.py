"""A real Kubernetes API server on loopback, with nothing behind it that would run a pod."""

import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import trustme
import yaml

from tests.support.clusters import wait_until

NAMESPACE = "restricted"
PATIENCE = 200  # seconds


def tool(name):
    found = shutil.which(name)
    assert found, f"{name} is not on PATH; `make test-deploy` installs it"
    return found


def run(name, *arguments, stdin=None):
    command = [tool(name), *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def background(command, log, **options):
    """A process that is killed at the end. If the block fails, the end of its log is printed."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield process
    except BaseException:
        print(f"{log.name}:\n{log.read_text()[-4000:]}")
        raise
    finally:
        process.kill()
        process.wait()


def wait_while_alive(processes, condition):
    def holds():
        assert all(process.poll() is None for process in processes), "a process exited early"
        return condition()

    wait_until(holds, PATIENCE)


class ApiServer:
    def __init__(self, flags):
        self.flags = flags

    def kubectl(self, *arguments, objects=()):
        # Not a List, which kubectl would validate itself instead of asking the server.
        return run("kubectl", *self.flags, *arguments, stdin=yaml.safe_dump_all(objects))

    def create(self, objects, *flags):
        strict = ["--validate=strict", "--warnings-as-errors"]
        return self.kubectl("create", "--filename=-", *strict, *flags, objects=objects)

    def dry_run(self, objects):
        return self.create(objects, "--dry-run=server")


@contextmanager
def api_server(folder):
    """Its namespace NAMESPACE enforces the restricted Pod Security level."""
    store, peer, api = free_ports(3)
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    authority, token = trustme.CA(), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    pem = folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    (folder / "kubeconfig").touch()  # so that the user's own cluster is out of reach
    etcd = [
        tool("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store_url}",
        f"--advertise-client-urls={store_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    kube = [
        tool("kube-apiserver"),
        f"--etcd-servers={store_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api}",
        f"--tls-cert-file={pem}",
        f"--tls-private-key-file={pem}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={pem}",
        f"--service-account-signing-key-file={pem}",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--allow-privileged",  # leaves the refusal to Pod Security
    ]
    server = ApiServer(
        [
            f"--kubeconfig={folder}/kubeconfig",
            f"--cache-dir={folder}/kubectl",
            f"--server=https://127.0.0.1:{api}",
            f"--certificate-authority={folder}/ca.pem",
            f"--token={token}",
            f"--namespace={NAMESPACE}",
        ]
    )
    with (
        background(etcd, folder / "etcd.log") as first,
        background(kube, folder / "kube-apiserver.log") as second,
    ):
        wait_while_alive(
            [first, second], lambda: server.kubectl("get", "--raw=/readyz").returncode == 0
        )
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        output(server.kubectl("create", "namespace", NAMESPACE))
        output(server.kubectl("label", "namespace", NAMESPACE, *levels))
        output(server.kubectl("create", "serviceaccount", "default"))  # no controller makes it
        yield server
