"""`peer doctor`."""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from peer.address import parse_address
from peer.cli.flags import Json, with_settings
from peer.network.secret import load_secret
from peer.settings import load_settings
from peer.tasks.task import Options, build_task, task_name
from peer.text import printable

MOST_ADDRESSES = 16


@with_settings(
    "run", "listen", "advertise", "peers", "peers_file", "mdns", "secret_file", "algorithm", "topology"
)
def doctor(
    address: Annotated[
        str | None, typer.Argument(help="Default: the listed peers, or those on mDNS.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="Compare with this task's model, as for `peer run`.")
    ] = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Find out why this machine does or does not reach the swarm."""
    settings = load_settings(keywords, {"run": task and task_name(task)})
    addresses = [parse_address(address)] if address is not None else []

    from peer.network.diagnosis import Finding, examine, find_peers, local_peer
    from peer.network.handshake import Identity
    from peer.network.tls import derive_credentials

    credentials = derive_credentials(load_secret(settings))
    local_address, own = local_peer(credentials, settings.run) or (None, None)
    if task is not None:
        from peer.tensors.manifest import Manifest
        from peer.training.choosing import choose

        built = build_task(task, Options())
        manifest = Manifest(built.model, built.optimizer).describe()
        own = Identity(0, task, settings.run or "", choose(settings).description, manifest)
    findings: list[dict[str, str]] = []

    def show(subject: str, finding: Finding) -> None:
        out = sys.stderr if as_json else sys.stdout
        if not findings or findings[-1]["address"] != subject:
            print(subject, file=out)
        findings.append({"address": subject, **asdict(finding)})
        print(printable(f"  {finding.level:<7} {finding.check:<13} {finding.detail}"), file=out, flush=True)
        if finding.fix:
            print(f"  {'':<21} try: {finding.fix}", file=out)

    if not addresses:
        run = settings.run or (own and own.run)
        addresses, how = find_peers(
            settings.model_copy(update={"run": run, "mdns": settings.mdns and bool(run)})
        )
        found = Finding("discovery", "ok", f"{len(addresses)} to try ({how})")
        fix = (
            "give an address, --peers or --peers-file; mDNS needs --run, and one local network with multicast"
        )
        show("this machine", found if addresses else replace(found, level="failed", fix=fix))
    for target in addresses[:MOST_ADDRESSES]:
        for finding in examine(
            target, settings, credentials, own, local_address.port if local_address else None
        ):
            show(str(target), finding)
    ok = all(finding["level"] != "failed" for finding in findings)
    if as_json:
        print(json.dumps({"ok": ok, "findings": findings}))
    raise typer.Exit(0 if ok else 1)
