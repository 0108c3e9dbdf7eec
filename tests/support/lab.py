"""Several hosts on one machine: network namespaces on a private bridge. Needs root and iproute2."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.relay import Relay


def can_make_hosts():
    return bool(shutil.which("ip")) and os.geteuid() == 0


class Lab:
    """Nothing in it has a route to the real host's network."""

    def __init__(self, stack, hosts_file, names):
        assert can_make_hosts(), "this needs root and iproute2"
        self._prefix, self._hosts_file = f"headway{os.getpid()}-", hosts_file
        self._stack = stack
        self.addresses = {name: f"198.18.0.{number}" for number, name in enumerate(names, 1)}
        self.publish()
        for name in ("switch", *names):
            subprocess.run(["ip", "netns", "add", self._prefix + name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + name])
        self.ip("switch", "link add br0 up type bridge")
        for name, address in self.addresses.items():
            far_end = f"peer eth0 netns {self._prefix}{name}"
            self.ip("switch", f"link add name {name} master br0 up type veth {far_end}")
            for command in (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                self.ip(name, command)

    def ip(self, name, command):
        subprocess.run(["ip", "-n", self._prefix + name, *command.split()], check=True)

    @contextmanager
    def unplugged(self, name):
        """Takes that host off the bridge. Nobody is told."""
        self.ip("switch", f"link set dev {name} nomaster")
        try:
            yield
        finally:
            self.ip("switch", f"link set dev {name} master br0")

    @contextmanager
    def dropping(self, name, to, port=None):
        """What one host sends to another is lost; with `port`, only what is from it or for it."""
        ends = [f"ipproto tcp {end} {port}" for end in ("sport", "dport")] if port else [""]
        rules = [f"to {self.addresses[to]} {end} blackhole" for end in ends]
        for rule in rules:
            self.ip(name, f"rule add {rule}")
        try:
            yield
        finally:
            for rule in rules:
                self.ip(name, f"rule delete {rule}")

    def door(self, name, port):
        """An address on the real host's loopback that leads to this port on that host's.

        gRPC connects from threads of its own, which `visiting` does not move."""
        visiting = self.visiting

        class Door(Relay):
            def _accept(self):
                with visiting(name):
                    super()._accept()

        return self._stack.enter_context(Door(f"127.0.0.1:{port}")).address

    def shape(self, name, rate=None, delay=None):
        """What that host sends, as in "1gbit" and "100us". Returns whether the kernel can do it."""
        queue = f"netem delay {delay} rate {rate}" if delay else f"tbf rate {rate} burst 70kb"
        queue = f"{queue} limit {'10000' if delay else '8mb'}" if rate else "pfifo"
        command = ["tc", "-n", self._prefix + name, "qdisc", "replace", "dev", "eth0", "root"]
        return subprocess.run([*command, *queue.split()], capture_output=True).returncode == 0

    def on(self, name, *prefix):
        """Runs a command on that host, with the lab's own /etc/hosts."""
        script = f'mount --bind {self._hosts_file} /etc/hosts && exec "$@"'
        enter = ["ip", "netns", "exec", self._prefix + name]
        return {"prefix": [*enter, "sh", "-c", script, "sh", *prefix]}

    def publish(self, *names):
        """What the name `schedulers` stands for, as a headless Service's would."""
        lines = (f"{self.addresses[name]} schedulers\n" for name in names)
        self._hosts_file.write_text("".join(lines))

    @contextmanager
    def visiting(self, name):
        """Moves this thread to that host. Threads that it starts meanwhile stay there."""
        setns = ctypes.CDLL(None).setns
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/run/netns/{self._prefix}{name}").open() as there,
        ):
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0
