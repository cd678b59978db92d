#!/usr/bin/env python3
"""Puts docker-compose.yml through kills, scaling, a stop and the end of a run, on the local Docker engine.

It uses a project name and a port of its own, and removes its containers, volumes and images.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from typing import Any

from checking import ACCURACY, CheckError, conclude, lowest_accuracy, passed, require, run, training, wait_for

STOP_WITHIN = 5.0
BUILD_PATIENCE = 3600.0
STEPS_BETWEEN_LOOKS = 40
SECRET_FILE = "/home/peer/.config/peer/secret"
THREE, SIX = ({f"peer-{number + 1}" for number in range(count)} for count in (3, 6))


class Project:
    def __init__(self) -> None:
        self.name = f"peer-check-{secrets.token_hex(3)}"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.dashboard = f"127.0.0.1:{free.getsockname()[1]}"
        # So long that the run cannot end early on a slow machine; `finish` shortens it.
        self.variables = {"PEERS": "3", "STEPS": "100000", "DASHBOARD_PORT": self.dashboard.split(":")[1]}
        try:
            run("docker", "compose", "version")
            self._compose = ["docker", "compose"]
        except CheckError:
            self._compose = ["docker-compose"]

    def compose(self, *arguments: str, **options: Any) -> str:
        line = [*self._compose, "-p", self.name, "-f", "docker-compose.yml", *arguments]
        return run(*line, env={**os.environ, **self.variables}, **options)

    def container(self, name: str) -> str:
        return f"{self.name}-{name}"

    def inspect(self, name: str, field: str) -> str:
        return run("docker", "inspect", "--format", f"{{{{{field}}}}}", self.container(name)).strip()

    def inside(self, name: str, *command: str) -> str:
        return run("docker", "exec", self.container(name), *command).strip()

    def log(self, name: str) -> str:
        """Of the container's latest life."""
        since = self.inspect(name, ".State.StartedAt")
        return run("docker", "logs", "--since", since, self.container(name), stderr=subprocess.STDOUT)

    def members(self, names: set[str]) -> dict[str, Any] | None:
        return training(json.loads(self.inside(min(names), "peer", "status", "127.0.0.1", "--json")), names)

    def await_members(self, names: set[str], accuracy: float = 0.0) -> dict[str, Any]:
        def look() -> dict[str, Any] | None:
            members = self.members(names)
            return members if members and lowest_accuracy(members) >= accuracy else None

        return wait_for(f"{', '.join(sorted(names))} to train at an accuracy of {accuracy} or more", look)

    def await_progress(self, names: set[str]) -> dict[str, Any]:
        """Each of `names` steps and exchanges, and nobody else is a member."""
        before = self.await_members(names)

        def look() -> dict[str, Any] | None:
            now = self.members(names)
            moved = now and all(
                now[name]["own_steps"] >= before[name]["own_steps"] + STEPS_BETWEEN_LOOKS
                and now[name]["exchanges"] > before[name]["exchanges"]
                for name in names
            )
            return now if moved else None

        return wait_for(f"{', '.join(sorted(names))} to step and exchange", look)

    def first_step(self, name: str, how: str) -> int:
        match = re.search(rf"{name} (?:{how}) run 'digits' at step (\d+)", log := self.log(name))
        require(match, f"{name} has not {how} the run:\n{log}")
        return int(match[1]) if match else 0

    def lives(self, names: set[str]) -> dict[str, str]:
        return {name: self.inspect(name, ".State.StartedAt") for name in names}

    def checkpoint_time(self, name: str) -> float:
        source = f"{self.container(name)}:/state/{name}/checkpoint.safetensors"
        with subprocess.Popen(["docker", "cp", source, "-"], stdout=subprocess.PIPE) as copy:
            try:
                with tarfile.open(fileobj=copy.stdout, mode="r|") as archive:
                    return max(entry.mtime for entry in archive)
            except tarfile.ReadError:
                raise CheckError(f"{name} has no checkpoint") from None


def await_dashboard(address: str, names: set[str]) -> None:
    def shows_them() -> bool:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/") as page, opener.open(f"http://{address}/state") as state:
            html, shown = page.read().decode(), state.read().decode()
        return "<html" in html and all(f'"{name}"' in shown for name in names)

    wait_for(f"the dashboard on {address}", shows_them, patience=30)


def least_step(members: dict[str, Any]) -> int:
    return min(int(member["step"]) for member in members.values())


def start(project: Project) -> None:
    project.compose("build", timeout=BUILD_PATIENCE)
    passed("the images build")
    project.compose("up", "-d")
    members = project.await_members(THREE, ACCURACY)
    passed(f"up: every peer is at {lowest_accuracy(members):.1%} or more, at step {least_step(members)}")
    await_dashboard(project.dashboard, THREE)
    for name in THREE | {"dashboard-1"}:
        require(project.inside(name, "id", "-u") != "0", f"{name} runs as root")
        published = run("docker", "port", project.container(name)).splitlines()
        require(all("-> 127.0.0.1:" in line for line in published), f"{name} publishes {published}")
    require(project.inside("peer-1", "stat", "-c", "%a", SECRET_FILE) == "600", "others can read the secret")
    image = project.inspect("peer-1", ".Image")
    run("docker", "run", "--rm", "--network=none", "--entrypoint=test", image, "!", "-e", SECRET_FILE)
    wait_for(
        "health", lambda: {project.inspect(name, ".State.Health.Status") for name in THREE} == {"healthy"}
    )
    passed("all are healthy, none is root, the dashboard is on loopback only, and the image has no secret")


def kill_each(project: Project) -> None:
    for victim in [*sorted(THREE), "dashboard-1"]:
        others = THREE - {victim}
        lives = project.lives(others)
        run("docker", "kill", project.container(victim))
        step = least_step(project.await_progress(others))
        own_port = run("docker", "port", project.container(min(others)), "7655").strip()
        await_dashboard(project.dashboard if victim in THREE else own_port, others)
        run("docker", "start", project.container(victim))
        members = project.await_members(THREE, ACCURACY)
        require(least_step(members) >= step, f"the run fell back from step {step}")
        require(project.lives(others) == lives, f"killing {victim} restarted another container")
        await_dashboard(project.dashboard, THREE)
        back = f"; back at step {project.first_step(victim, 'joined|resumed')}" if victim in THREE else ""
        passed(f"kill {victim}: the others train on, and a dashboard answers{back}")


def scale(project: Project) -> None:
    lives, step = project.lives(THREE), least_step(project.await_members(THREE))
    project.compose("up", "-d", "--scale", "peer=6")
    project.await_progress(SIX)
    members = project.await_members(SIX, ACCURACY)
    joined = min(project.first_step(name, "joined") for name in SIX - THREE)
    require(joined >= step, f"a new peer began at step {joined}, but the run was at {step}")
    require(project.lives(THREE) == lives, "scaling restarted a peer")
    passed(
        f"scale to 6: three join from step {joined}, and all are at {lowest_accuracy(members):.1%} or more"
    )


def stop_and_resume(project: Project) -> float:
    """Returns how long the stop took."""
    step = least_step(project.await_members(SIX))
    engine_clock = int(project.inside("peer-1", "date", "+%s"))
    began = time.monotonic()
    project.compose("stop")
    took = time.monotonic() - began
    for name in SIX:
        require(project.inspect(name, ".State.ExitCode") == "143", f"{name} did not leave cleanly")
        require(project.checkpoint_time(name) >= engine_clock, f"{name} wrote no checkpoint when stopped")
    project.compose("up", "-d", "--scale", "peer=6")
    project.await_progress(SIX)
    resumed = min(project.first_step(name, "joined|resumed") for name in SIX)
    require(resumed >= step, f"stopped after step {step}, but a peer went on from {resumed}")
    passed(f"stop after step {step}: six checkpoints are written, and up goes on from step {resumed}")
    return took


def finish(project: Project) -> None:
    step, secret = least_step(project.await_members(SIX)), project.inside("peer-1", "sha256sum", SECRET_FILE)
    project.compose("down")
    project.variables["STEPS"] = str(step + 1000)
    project.compose("up", "-d")
    project.await_members(THREE)
    require(project.inside("peer-1", "sha256sum", SECRET_FILE) == secret, "the secret has changed")
    resumed = min(project.first_step(name, "joined|resumed") for name in THREE)
    require(resumed >= step, f"down after step {step}, but a peer went on from {resumed}")
    passed(f"down and up: three go on from step {resumed}")

    def result() -> tuple[str, str]:
        codes = run("docker", "wait", *map(project.container, THREE)).split()
        require(set(codes) == {"0"}, f"the peers exited with {codes}")
        ends = [re.findall(r"accuracy ([\d.]+),.* digest (\w+)", project.log(name)) for name in THREE]
        require(ends[0] and all(end == ends[0] for end in ends), f"the final models differ: {ends}")
        return str(ends[0][0][0]), str(ends[0][0][1])

    accuracy, digest = result()
    require(float(accuracy) >= ACCURACY, f"the final accuracy is {accuracy}")
    passed(f"the run ends with one model, at {float(accuracy):.1%}")
    project.compose("up")
    require(result() == (accuracy, digest), "up after the end changed the model")
    require(all("has already finished" in project.log(name) for name in THREE), "a peer trained again")
    passed("up after the end says so, keeps the model, and returns")


def check(cleanup: contextlib.ExitStack) -> None:
    run("docker", "info")
    project = Project()
    cleanup.callback(project.compose, "down", "--volumes", "--rmi", "local", "--timeout", "10")
    try:
        start(project)
        kill_each(project)
        scale(project)
        took = stop_and_resume(project)
        finish(project)
    except CheckError:
        print(project.compose("logs", "--tail", "20"), file=sys.stderr)
        raise
    # Judged last, because a busy machine can fail this alone.
    require(took <= STOP_WITHIN, f"stopping six peers took {took:.1f} s, more than {STOP_WITHIN:.0f}")
    passed(f"stopping six peers took {took:.1f} s")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    socket.setdefaulttimeout(10)
    conclude(check)
