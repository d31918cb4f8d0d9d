"""Two hosts, each with its own network, processes and sshd. They share a disk, as with a home folder on NFS.

The test reaches them over one network, and they reach each other over a second.
"""

import getpass
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.cluster.networks import new_network
from tests.cluster.servers import program
from tests.cluster.sshd import make_key, node_profile, sshd_server


class Host:
    def __init__(self, number, keys, network):
        self.login, self.address = f"10.78.0.{number}", f"10.78.1.{number}"
        self.name, self.network = f"{getpass.getuser()}@{self.login}", network
        self._keys, self._sshd = keys, None

    def switch_on(self):
        if not self._sshd:
            self.network.run("ip link set fabric up")
            # Every process of the host ends with its sshd, and that ends with the test run.
            tied = [program("setpriv"), "--pdeathsig=KILL"]
            own_processes = [program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
            self._sshd = sshd_server(self._keys, self.login, [*self.network.prefix, *tied, *own_processes])
            self._sshd.start()

    def switch_off(self):
        """The other host hears nothing of it, as in a power cut."""
        if self._sshd:
            self.network.run("ip link set fabric down")
            processes = self.processes()
            self._sshd.stop()
            self._sshd = None
            psutil.wait_procs(processes)

    def processes(self, module=""):
        """Those of modelyard, or those that run this module of it."""
        found = []
        for process in psutil.Process(self._sshd.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "MODELYARD_PROCESS" in process.environ() and (not module or module in process.cmdline()):
                    found.append(process)
        return found

    def listens_on(self):
        """The addresses of all that listens here, apart from sshd."""
        sockets = [line.split()[3] for line in self.network.run("ss -Hltn").splitlines()]
        return {each.rpartition(":")[0] for each in sockets if each != f"{self.login}:22"}


class Hosts(list):
    def __init__(self, keys):
        self._keys = keys

    def profile(self, **fields):
        hosts = [{"host": host.name, "address": host.address} for host in self]
        return node_profile(self._keys, **{"hosts": hosts} | fields)


@contextmanager
def two_hosts(folder):
    """Within the block, this thread is on the network that reaches them."""
    host_key, hosts = make_key(folder / "host"), Hosts(folder)
    make_key(folder / "user")
    (folder / "known_hosts").write_text(f"10.78.0.* {host_key}")
    with ExitStack() as stack:
        office, *networks = (stack.enter_context(new_network()) for _ in range(3))
        office.run("ip link add office up type bridge")
        office.run("ip address add 10.78.0.254/24 dev office")
        networks[0].run(f"ip link add fabric type veth peer name fabric netns {networks[1].pid}")
        for number, network in enumerate(networks, 1):
            hosts.append(host := Host(number, folder, network))
            office.run(
                f"ip link add to{number} up master office type veth peer name login netns {network.pid}"
            )
            network.run(f"ip address add {host.login}/24 dev login")
            network.run(f"ip address add {host.address}/24 dev fabric")
            network.run("ip link set login up")
            stack.callback(host.switch_off)
            host.switch_on()
        stack.enter_context(office.entered())
        yield hosts
