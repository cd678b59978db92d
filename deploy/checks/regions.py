#!/usr/bin/env python3
"""Follows the three-region guide of docs/deploy.md on three machines made of namespaces, through two outages.

The commands are read from the guide, and each machine boots systemd. Needs root, systemd-nspawn, iproute2,
nftables, and a python3 under /usr that has venv. Only the installation uses the real network.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from checking import (
    ACCURACY,
    ROOT,
    CheckError,
    conclude,
    lowest_accuracy,
    passed,
    require,
    run,
    training,
    wait_for,
)
from guide import region_steps
from internet import Internet
from machine import PATH, Machine

ROUND_TRIP = 0.150
MEGABITS = 20
OUTAGE = 30.0
REGIONS = {"frankfurt", "oregon", "tokyo"}
BEHIND_NAT = "tokyo"
INSTALL_PATIENCE = 3600.0


def install(script: str, folder: Path) -> Path:
    """Run the guide's installation once for all machines, with its writes to /opt caught in `folder`."""
    require(not Path("/opt/peer").exists(), "this machine has an /opt/peer of its own")
    for part in ("opt", "work"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    overlay = 'mount -t overlay -o "lowerdir=/opt,upperdir=$0/opt,workdir=$0/work" overlay /opt\n'
    command = ["unshare", "--mount", "bash", "-ec", overlay + script, str(folder)]
    run(*command, env={**os.environ, "PATH": PATH}, timeout=INSTALL_PATIENCE)
    return folder / "opt"


class Regions:
    def __init__(self, cleanup: contextlib.ExitStack, disks: Path, opt: Path) -> None:
        self.internet = Internet(cleanup, ROUND_TRIP, MEGABITS)
        self.addresses = {
            region: self.internet.add(region, region == BEHIND_NAT) for region in sorted(REGIONS)
        }
        self.internet.start()
        self.machines: dict[str, Machine] = {}
        for region in sorted(REGIONS):
            self.machines[region] = machine = Machine(self.internet.namespace(region), disks / region, opt)
            shutil.copytree(ROOT / "deploy", machine.clone / "deploy")
            cleanup.callback(machine.cut_power)
            machine.boot()

    def await_members(self, names: set[str], accuracy: float = 0.0) -> dict[str, Any]:
        def look() -> dict[str, Any] | None:
            ask = "cd /etc/peer && /opt/peer/bin/peer status 127.0.0.1 --json"
            members = training(json.loads(self.machines[min(names)].shell(ask)), names)
            return members if members and lowest_accuracy(members) >= accuracy else None

        return wait_for(f"{', '.join(sorted(names))} to train at an accuracy of {accuracy} or more", look)

    def journal(self, region: str) -> str:
        return self.machines[region].shell("journalctl --unit peer --output cat")

    def unit(self, region: str, field: str) -> str:
        return self.machines[region].shell(f"systemctl show peer --value --property {field}").strip()


def follow_guide(regions: Regions, steps: dict[str, str]) -> None:
    first = regions.machines["frankfurt"]
    first.shell(steps["Make the secret"])
    for region, machine in regions.machines.items():
        if machine is not first:
            shutil.copy(first.home / "peer.secret", machine.home)
        peers = machine.clone / "deploy" / "regions" / "peers"
        peers.write_text(
            re.sub(r"(\w+)\.example\.org", lambda host: regions.addresses[host[1]], peers.read_text())
        )
        machine.shell(steps["Start"], REGION=region)
        complaints = machine.shell("systemd-analyze verify --man=no /etc/systemd/system/peer.service 2>&1")
        require(not complaints, f"systemd-analyze verify: {complaints}")
    members = regions.await_members(REGIONS, ACCURACY)
    require(members[BEHIND_NAT]["address"] is None, f"{BEHIND_NAT} advertises an address")
    passed(f"three regions train under systemd, all at {lowest_accuracy(members):.1%} or more")

    report = regions.machines[BEHIND_NAT].shell(steps["Look"])
    round_trips = [float(ms) / 1000 for ms in re.findall(r"round trip +([\d.]+) ms", report)]
    rates = [float(rate) for rate in re.findall(r"([\d.]+) Mbit/s", report)]
    require(round_trips and min(round_trips) >= ROUND_TRIP, f"the links are not delayed:\n{report}")
    # The doctor's figure is a rough one.
    require(rates and max(rates) <= 1.25 * MEGABITS, f"the links are not capped:\n{report}")
    passed(
        f"peer doctor, behind NAT: round trips of {min(round_trips) * 1000:.0f} to "
        f"{max(round_trips) * 1000:.0f} ms, {min(rates):.0f} to {max(rates):.0f} Mbit/s"
    )


def outage(regions: Regions, region: str, power: bool) -> None:
    others = REGIONS - {region}
    processes = {other: regions.unit(other, "MainPID") for other in others}
    regions.internet.cut_off.add(region)
    if power:
        regions.machines[region].cut_power()
    before = regions.await_members(others)
    time.sleep(OUTAGE)
    after = regions.await_members(others)
    steps, exchanges = (
        min(after[other][count] - before[other][count] for other in others)
        for count in ("own_steps", "exchanges")
    )
    require(steps >= OUTAGE and exchanges, f"without {region}: {steps} steps and {exchanges} exchanges")
    regions.internet.cut_off.remove(region)
    returned = time.monotonic()
    if power:
        regions.machines[region].boot()
    regions.await_members(REGIONS)
    took = time.monotonic() - returned
    members = regions.await_members(REGIONS, ACCURACY)
    require(members[region]["step"] >= min(member["step"] for member in after.values()), f"{region} lags")
    require(
        {other: regions.unit(other, "MainPID") for other in others} == processes, "another peer restarted"
    )
    passed(
        f"{region} loses its {'power' if power else 'network'}: the others take {steps} steps and "
        f"{exchanges} exchanges each; it is back in {took:.0f} s, "
        f"and all reach {lowest_accuracy(members):.1%} or more"
    )


def finish(regions: Regions) -> None:
    wait_for("the end", lambda: all(regions.unit(name, "ActiveState") == "inactive" for name in REGIONS), 900)
    results = set()
    for region in REGIONS:
        journal = regions.journal(region)
        require(
            regions.unit(region, "ExecMainStatus") == "0" and "Traceback" not in journal, f"{region} failed"
        )
        together = re.search(rf"finished at step \d+ with {', '.join(sorted(REGIONS))}", journal)
        result = re.search(r"accuracy ([\d.]+),.* digest (\w+)", journal)
        require(together and result, f"{region} did not finish with the others")
        results.add(result.groups() if result else ())
    require(len(results) == 1, f"the final models differ: {results}")
    accuracy = float(results.pop()[0])
    require(accuracy >= ACCURACY, f"the final accuracy is {accuracy}")
    passed(f"the run ends with one model in three regions, at {accuracy:.1%}")


def check(cleanup: contextlib.ExitStack, keep: Path | None) -> None:
    require(os.geteuid() == 0, "this check needs root")
    missing = [tool for tool in ("systemd-nspawn", "ip", "tc", "nft", "pgrep") if not shutil.which(tool)]
    require(not missing, f"this check needs {', '.join(missing)}")
    os.umask(0o022)
    folder, steps = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), region_steps()
    opt = install(steps["Install"], (keep or folder).resolve())
    passed("installed")
    regions = Regions(cleanup, folder, opt)
    try:
        follow_guide(regions, steps)
        outage(regions, "frankfurt", power=False)
        outage(regions, BEHIND_NAT, power=True)
        finish(regions)
    except CheckError:
        for region in sorted(REGIONS):
            with contextlib.suppress(CheckError):
                print(f"--- {region}\n{regions.journal(region)[-3000:]}")
        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the installation here, to be quicker next time"
    )
    conclude(partial(check, keep=parser.parse_args().keep))
