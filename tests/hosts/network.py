"""Hosts made of network namespaces: with no names and no route out, and gone with their holders."""

import contextlib
import ctypes
import os
import subprocess

from ..support import Process

CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), (
            "can't make a network namespace: this needs Linux and root"
        )
        self.pid = self._holder.pid
        self._namespace = f"/proc/{self.pid}/ns/net"
        assert os.readlink(self._namespace) != os.readlink("/proc/self/ns/net")
        self._enter = ["nsenter", f"--net={self._namespace}"]
        self.run("ip link set lo up")

    def run(self, command, text=None):
        arguments = [*self._enter, *command.split()]
        return subprocess.run(
            arguments, input=text, text=True, check=True, stdout=subprocess.PIPE
        ).stdout

    def start(self, *command, env=None):
        return Process(*command, program=self._enter, env=env)

    def make_switch(self, address):
        self.run("ip link add switch type bridge")
        self.run(f"ip address add {address}/24 dev switch")
        self.run("ip link set switch up")

    def plug_in(self, host, address):
        self.run(f"ip link add port{host.pid} type veth peer name eth0 netns {host.pid}")
        self.run(f"ip link set port{host.pid} master switch up")
        host.run(f"ip address add {address}/24 dev eth0")
        host.run("ip link set eth0 up")

    @contextlib.contextmanager
    def cut_off(self):
        """Every packet to or from it is lost, as with a pulled cable. Yields a count of them."""
        chains = [
            f"chain {way} {{ type filter hook {way} priority 0; counter drop; }}"
            for way in ("input", "output")
        ]
        self.run("nft -f -", "table ip cut {\n" + "\n".join(chains) + "\n}\n")
        try:
            yield lambda: sum(
                int(part.split()[0])
                for part in self.run("nft list table ip cut").split("packets")[1:]
            )
        finally:
            self.run("nft delete table ip cut")

    @contextlib.contextmanager
    def entered(self):
        """This thread, and threads that it starts, make their sockets on this host."""
        with open("/proc/thread-self/ns/net") as home, open(self._namespace) as here:
            _set_namespace(here)
            try:
                yield
            finally:
                _set_namespace(home)

    def close(self):
        self._holder.communicate()


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
