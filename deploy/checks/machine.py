"""A machine that boots systemd in a network namespace. It shares this one's /usr, read-only, and no more."""

import contextlib
import os
import secrets
import signal
import subprocess
from pathlib import Path

from checking import require, run, wait_for

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
CLONE = "/root/clone"


class Machine:
    def __init__(self, namespace: str, disk: Path, opt: Path) -> None:
        self.home = disk / "root"
        self.clone = self.home / "clone"
        self._namespace, self._disk, self._opt = namespace, disk, opt
        self._container: subprocess.Popen[bytes] | None = None
        for folder in (disk / "etc", disk / "var" / "log" / "journal", self.clone):
            folder.mkdir(parents=True)
        (disk / "etc" / "machine-id").write_text(secrets.token_hex(16) + "\n")

    def boot(self) -> None:
        # Each systemd needs a control group to itself.
        group = _own_control_group() / self._namespace
        group.mkdir()
        command = [
            *("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")),
            *("systemd-nspawn", "--quiet", "--register=no", "--keep-unit", "--console=passive"),
            *("--directory=/", "--volatile=yes", "--resolv-conf=off", "--link-journal=no"),
            *(f"--bind={self._disk / folder}:/{folder}" for folder in ("etc", "var", "root")),
            f"--bind-ro={self._opt}:/opt",
            f"--machine={self._namespace}",
            f"--network-namespace-path=/run/netns/{self._namespace}",
            *("--boot", "systemd.unit=multi-user.target", "systemd.firstboot=off"),
        ]
        with (self._disk / "nspawn.log").open("w") as log:
            environment = {"PATH": PATH, "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
            self._container = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for("systemd to boot", lambda: self.shell("systemctl is-active multi-user.target"), patience=90)

    def cut_power(self) -> None:
        if self._container is None:
            return
        for init in self._children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(init, signal.SIGKILL)
        self._container.wait()
        self._container = None
        for group in Path("/sys/fs/cgroup").glob(f"**/{self._namespace}"):
            run("find", group, "-depth", "-type", "d", "-delete")

    def shell(self, script: str, **variables: str) -> str:
        """Run `script` as root, in the clone."""
        children = self._children()
        require(children, f"the machine is off: {(self._disk / 'nspawn.log').read_text()}")
        enter = ["nsenter", f"--target={children[0]}", "--mount", "--uts", "--ipc", "--net", "--pid"]
        environment = {"PATH": PATH, "HOME": "/root", **variables}
        return run(*enter, "bash", "-ec", f"cd {CLONE}\n{script}", env=environment)

    def _children(self) -> list[int]:
        if self._container is None or self._container.poll() is not None:
            return []
        listed = subprocess.run(["pgrep", "-P", str(self._container.pid)], capture_output=True)
        return [int(process) for process in listed.stdout.split()]


def _own_control_group() -> Path:
    mount = run("findmnt", "--types=cgroup2", "--first-only", "--noheadings", "--output=TARGET").strip()
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return Path(mount + next(line.removeprefix("0::") for line in lines if line.startswith("0::")))
