"""The first process in the sandbox: a control plane and one node. The kernel ends them all when it exits."""

import json
import os
import resource
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.cluster.kubernetes import dns
from tests.cluster.kubernetes.image import IMAGE, write_image
from tests.cluster.kubernetes.sandbox import CGROUPS, hierarchies

ADDRESS = "10.77.0.1"
"""The sandbox's own bridge. Pods reach servers that listen here."""
CNI_PLUGINS = Path("/usr/lib/cni")
PROGRAMS = [
    *(
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubelet",
        "kube-proxy",
        "kubectl",
    ),
    *("containerd", "ctr", "runc", "busybox", "ip", "iptables", "mount", "openssl", "unshare"),
]
_PODS, _SERVICES, _API = "10.77.0.0/24", "10.77.1.0/24", f"https://{ADDRESS}:6443"
_CONTROLLERS = (
    "deployment,replicaset,job,garbagecollector,endpointslice,"
    "serviceaccount,namespace,resourcequota,nodelifecycle,root-ca-cert-publisher"
)
# No namespace covers these, and kubelet writes each that differs from what it wants.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def kubeconfig(folder, token):
    server = {"server": _API, "certificate-authority": str(folder / "apiserver.crt")}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": server}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "current-context": "sandbox",
        }
    )


def _run(command):
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)


def _write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def _start(program, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with Path(f"{program}.log").open("wb") as log:
        subprocess.Popen([program, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _keep_trying(command):
    deadline = time.monotonic() + 240
    while (result := subprocess.run(command.split(), capture_output=True, text=True)).returncode:
        if time.monotonic() > deadline:
            logs = "".join(f"\n{log}:\n{log.read_text()[-1000:]}" for log in Path().glob("*.log"))
            sys.exit(f"{command}: {result.stderr}{logs}")
        time.sleep(0.5)


def _furnish():
    """Mounts and addresses that only the sandbox sees."""
    socket.sethostname("sandbox")
    _run(
        "mount --make-rshared /"
    )  # among the sandbox's own mounts: unshare has cut them off from the machine's
    for path in (CGROUPS, "/run", "/var/lib", "/var/log"):
        _run(f"mount -t tmpfs sandbox {path}")
    for controllers, path in hierarchies().items():
        path.mkdir()
        _run(f"mount -t cgroup -o {'none,' * controllers.startswith('name=')}{controllers} cgroup {path}")
    for name, value in _KUBELET_SYSCTLS.items():
        if Path("/proc/sys", name).exists():
            _run(f"mount --bind {_write(f'sysctl/{Path(name).name}', str(value))} /proc/sys/{name}")
    _run("ip link add pods type bridge")
    _run(f"ip address add {ADDRESS}/24 dev pods")
    for device in ("lo", "pods"):
        _run(f"ip link set {device} up")
    _run(f"ip route add {_SERVICES} dev pods")


def _start_runtime(folder):
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isGateway": True,
        "ipam": {"type": "host-local", "subnet": _PODS, "routes": [{"dst": _SERVICES}]},
    }
    network = _write(
        "cni/pods.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
    )
    settings = f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        cni = {{bin_dir = "{CNI_PLUGINS}", conf_dir = "{network.parent}"}}
        disable_apparmor = true
        restrict_oom_score_adj = true
        sandbox_image = "{IMAGE}"
    """
    _start("containerd", config=_write("containerd.toml", settings), root=folder / "containerd")
    _keep_trying(
        f"ctr --namespace k8s.io images import {write_image(folder / 'image', shutil.which('busybox'))}"
    )


def _start_control_plane(folder, admin):
    token, key = secrets.token_hex(16), folder / "accounts.key"
    admin.write_text(kubeconfig(folder, token))
    _run(f"openssl genrsa -out {key} 2048")
    _start("etcd", data_dir=folder / "etcd", unsafe_no_fsync="true")
    _start(
        "kube-apiserver",
        etcd_servers="http://127.0.0.1:2379",
        bind_address=ADDRESS,
        advertise_address=ADDRESS,
        cert_dir=folder,
        authorization_mode="RBAC",
        token_auth_file=_write("tokens.csv", f"{token},admin,admin,system:masters\n"),
        service_account_issuer=_API,
        service_account_key_file=key,
        service_account_signing_key_file=key,
        service_cluster_ip_range=_SERVICES,
        kubelet_preferred_address_types="InternalIP",
    )


def _start_node(folder, admin):
    alone = {"kubeconfig": admin, "leader_elect": "false", "secure_port": 0}
    _start(
        "kube-controller-manager",
        controllers=_CONTROLLERS,
        flex_volume_plugin_dir=folder / "flex",
        root_ca_file=folder / "apiserver.crt",
        **alone,
    )
    _start("kube-scheduler", **alone)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": dns.DOMAIN,
        "evictionHard": {"memory.available": "50Mi"},
        "failCgroupV1": False,
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": str(folder / "flex"),
    }
    _start(
        "kubelet",
        config=_write("kubelet.json", json.dumps(kubelet)),
        kubeconfig=admin,
        root_dir=folder / "kubelet",
        node_ip=ADDRESS,
    )
    # With its defaults it would resize the machine's connection table.
    untouched = (
        "conntrack_max_per_core",
        "conntrack_tcp_timeout_established",
        "conntrack_tcp_timeout_close_wait",
    )
    # Without masquerading, one pod's answer would cross the bridge to another under its own address.
    _start(
        "kube-proxy", kubeconfig=admin, oom_score_adj=0, masquerade_all="true", **dict.fromkeys(untouched, 0)
    )


def main(folder):
    if os.getpid() != 1:
        sys.exit("This changes mounts and networks, so it runs only inside the sandbox.")
    os.chdir(folder)
    admin = folder / "admin.json"
    os.environ.update(KUBECONFIG=str(admin), HOME=str(folder))
    _furnish()
    _start_control_plane(folder, admin)
    _start_runtime(folder)
    _keep_trying("kubectl get --raw /readyz")
    dns.serve(ADDRESS)
    _start_node(folder, admin)
    _keep_trying("kubectl wait node/sandbox --for=condition=Ready --timeout=5s")
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
