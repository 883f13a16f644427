"""Hosts in network namespaces, joined by a bridge in one more. The machine's own network is untouched."""

import os
import shutil
import subprocess

HUB_ADDRESS = "10.77.0.1"


def available() -> bool:
    return (
        bool(shutil.which("ip"))
        and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    )


class Network:
    """Inside the `with` block this thread, and what it starts, is on the hub."""

    def __init__(self) -> None:
        self.hosts: dict[str, int] = {}

    def __enter__(self) -> "Network":
        self.home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        os.unshare(os.CLONE_NEWNET)
        ip(
            "link set lo up",
            "link add hub type bridge",
            f"address add {HUB_ADDRESS}/24 dev hub",
            "link set hub up",
        )
        return self

    def __exit__(self, *failure: object) -> None:
        os.setns(self.home, os.CLONE_NEWNET)
        os.close(self.home)
        for name in self.hosts:
            ip(f"netns delete {self.namespace(name)}")

    def namespace(self, name: str) -> str:
        return f"millrace-{os.getpid()}-{name}"

    def address(self, name: str) -> str:
        return f"10.77.0.{self.hosts[name]}"

    def host(self, name: str) -> list[str]:
        """The prefix that runs a command on this host, which is made if it is new."""
        namespace = self.namespace(name)
        if name not in self.hosts:
            number = self.hosts[name] = len(self.hosts) + 2
            ip(
                f"netns add {namespace}",
                f"link add port{number} type veth peer name eth0 netns {namespace}",
                f"link set port{number} master hub up",
                f"-n {namespace} address add {self.address(name)}/24 dev eth0",
                f"-n {namespace} link set eth0 up",
                f"-n {namespace} link set lo up",
            )
        return ["ip", "netns", "exec", namespace]

    def cut_off(self, name: str) -> None:
        """Its packets vanish, while its own interface stays up."""
        ip(f"link set port{self.hosts[name]} nomaster")

    def restore(self, name: str) -> None:
        ip(f"link set port{self.hosts[name]} master hub")

    def isolate(self, names: list[str], isolated: bool = True) -> None:
        """These hosts cannot reach each other, though each still reaches all the rest."""
        setting = "on" if isolated else "off"
        ip(*(f"link set port{self.hosts[name]} type bridge_slave isolated {setting}" for name in names))


def ip(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
