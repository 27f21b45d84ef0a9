"""Machines made of network namespaces, on one bridge, with no route out. Needs root."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNET = 0x40000000


def can_make_hosts() -> bool:
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


class Host:
    def __init__(self, name: str, address: str) -> None:
        self.name = name
        self.address = address
        self.prefix = ["ip", "netns", "exec", name]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets and processes that this thread makes meanwhile are on the host."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            if libc.setns(there.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")
            try:
                yield
            finally:
                libc.setns(home.fileno(), _CLONE_NEWNET)

    def unplug(self, is_out: bool) -> None:
        """Its packets vanish, both ways."""
        switch, _, number = self.name.rpartition("-")
        _ip(f"-n {switch} link set port{number} {'nomaster' if is_out else 'master bridge0'}")

    def firewall(self, rule: str | None) -> None:
        """An nftables rule for what comes in, or None to let everything in again."""
        rules = "flush ruleset\n"
        if rule:
            chain = f"type filter hook input priority 0; iif lo accept; {rule};"
            rules += f"table inet test {{\nchain input {{ {chain} }}\n}}\n"
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)


class Network:
    def __init__(self) -> None:
        self._switch = f"wg{os.getpid()}{secrets.token_hex(2)}"
        self._hosts: list[Host] = []
        _ip(f"netns add {self._switch}")
        _ip(f"-n {self._switch} link add bridge0 up type bridge")

    def host(self) -> Host:
        number = len(self._hosts) + 1
        host = Host(f"{self._switch}-{number}", f"10.77.0.{number}")
        _ip(f"netns add {host.name}")
        self._hosts.append(host)
        _ip(f"-n {host.name} link add eth0 type veth peer name port{number} netns {self._switch}")
        _ip(f"-n {self._switch} link set port{number} up master bridge0")
        _ip(f"-n {host.name} address add {host.address}/24 dev eth0")
        _ip(f"-n {host.name} link set eth0 up")
        _ip(f"-n {host.name} link set lo up")
        # `ip netns exec` lays these over /etc: no name server, and a host name that is unknown.
        settings = Path("/etc/netns", host.name)
        settings.mkdir(parents=True)
        (settings / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (settings / "hosts").write_text("127.0.0.1 localhost\n")
        return host

    def close(self) -> None:
        for name in [*(host.name for host in self._hosts), self._switch]:
            _ip(f"netns delete {name}")
            shutil.rmtree(Path("/etc/netns", name), ignore_errors=True)
