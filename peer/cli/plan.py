"""`peer plan`."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peer.cli.flags import Json
from peer.errors import UsageError
from peer.network.peer_file import read_peer_file
from peer.text import byte_size, listing, printable
from peer.units import parse_bandwidth, parse_duration

if TYPE_CHECKING:
    from peer.graphs import Mixing, Network

MOST_NODES = 4096  # the eigendecomposition is cubic
_SIZE = re.compile(r"([0-9]+\.?[0-9]*) *(B|[kKMGT]i?B)")


def plan(
    topology: Annotated[
        str | None,
        typer.Option(help="As in `peer run`. Default: file if the peer file has edges, else auto."),
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="How many peers. Default: the peer file's count.")] = None,
    peers_file: Annotated[Path | None, typer.Option(help="The peers' names, and their edges.")] = None,
    directed: Annotated[bool, typer.Option("--directed", help="For push-sum: edges are one-way.")] = False,
    mixing_weights: Annotated[str, typer.Option(help="metropolis, uniform or fastest.")] = "metropolis",
    sequence: Annotated[str | None, typer.Option(help="exact, learned, or a saved file.")] = None,
    tau: Annotated[int | None, typer.Option(help="A learned sequence's length.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Give the sequence this error.")] = None,
    model_size: Annotated[str, typer.Option(help="One copy of the model, as sent.")] = "100MB",
    latency: Annotated[str, typer.Option(help="One way.")] = "50ms",
    bandwidth: Annotated[str, typer.Option(help="Of each peer, in each direction.")] = "100Mbit/s",
    local_steps: Annotated[int, typer.Option(min=1, max=10**9, help="Steps between rounds.")] = 1,
    step_time: Annotated[str, typer.Option(help="One training step.")] = "1s",
    picture: Annotated[Path | None, typer.Option(help="Draw the graph into this .png, .svg or .pdf.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the matrices, for `--sequence FILE`.")] = None,
    as_json: Json = False,
) -> None:
    """Gap, rounds, traffic and time to consensus, before any machine is started."""
    from peer import graphs

    network = graphs.Network(parse_duration(latency), parse_bandwidth(bandwidth))
    model_bytes, step_seconds = _parse_size(model_size), parse_duration(step_time)
    names, edges = _peers(nodes, peers_file)
    topology = topology or ("file" if edges else "auto")
    if topology == "file":
        if peers_file is None:
            raise UsageError("--topology file needs --peers-file")
        if pair := graphs.unreachable_pair(graphs.edge_graph(len(names), edges, directed)):
            raise UsageError(
                f"the graph in {peers_file} is not {'strongly ' * directed}connected: "
                f"add a route from {names[pair[0]]} to {names[pair[1]]}"
            )
    mixing = graphs.build_mixing(
        topology,
        len(names),
        weights=mixing_weights,
        sequence=sequence,
        tau=tau,
        epsilon=epsilon,
        edges=edges if topology == "file" else None,
        directed=directed,
    )
    is_sequence = sequence is not None or topology in graphs.SEQUENCE_TOPOLOGIES
    report = {"topology": topology, **_graph_report(mixing, names, is_sequence)}
    report |= _cost_report(mixing, report["rounds"], model_bytes, network, local_steps, step_seconds)
    if picture is not None:
        graphs.draw(mixing, picture, [printable(name) for name in names])
    if save is not None:
        graphs.save_sequence(mixing, save)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report, f"{byte_size(model_bytes)} model, {latency} latency, {bandwidth}")


def _parse_size(text: str) -> float:
    if match := _SIZE.fullmatch(text.strip()):
        base = 1024 if "i" in match[2] else 1000
        if 0 < (size := float(match[1]) * math.pow(base, "BKMGT".index(match[2][0].upper()))) < 1e18:
            return size
    raise UsageError(f"{text!r} is not a size in bytes; write it like 400MB or 1.5GiB")


def _peers(nodes: int | None, path: Path | None) -> tuple[list[str], list[tuple[int, int]]]:
    """Names in order of place, and the file's edges."""
    if nodes is None and path is None:
        raise UsageError("give --nodes or --peers-file")
    entries = {entry.name or str(entry.address): entry for entry in read_peer_file(path)} if path else {}
    if path and nodes not in (None, len(entries)):
        raise UsageError(f"--nodes is {nodes}, but {path} lists {len(entries)}; leave out one of them")
    if not 1 <= (n := nodes or len(entries)) <= MOST_NODES:
        raise UsageError(f"plan takes 1 to {MOST_NODES} peers, not {n}")
    names = sorted(entries) or [str(k) for k in range(n)]
    places = {name: place for place, name in enumerate(names)}
    return names, [(places[name], places[to]) for name, entry in entries.items() for to in entry.edges]


def _graph_report(mixing: "Mixing", names: list[str], is_sequence: bool) -> dict[str, Any]:
    from peer import graphs

    two_way = (mixing.links == mixing.links.T).all()  # learning needs that
    report = {
        "name": mixing.name,
        "nodes": mixing.size,
        "degree": mixing.degree,
        "spectral_gap": mixing.spectral_gap,
        "rounds": graphs.rounds_to_consensus(mixing),
        "cut_peers": [names[k] for k in graphs.cut_peers(mixing.links)],
        "recommended_tau": graphs.recommended_tau(mixing.links) if two_way else None,
    }
    if is_sequence:
        report |= {"tau": mixing.tau, "epsilon": mixing.epsilon, "violations": mixing.violations}
        report |= {"meets_assumptions": mixing.meets_assumptions}
    return report


def _cost_report(
    mixing: "Mixing", rounds: int, model_bytes: float, network: "Network", local_steps: int, step_time: float
) -> dict[str, Any]:
    from peer import graphs

    cycle = graphs.gossip_cost(mixing, mixing.tau, model_bytes, network)
    costs = {
        "round": graphs.Cost(cycle.models / mixing.tau, cycle.seconds / mixing.tau),
        "consensus": graphs.gossip_cost(mixing, rounds, model_bytes, network),
        "all_reduce": graphs.all_reduce_cost(mixing.size, model_bytes, network),
    }
    report: dict[str, Any] = {k: {**asdict(c), "bytes": c.models * model_bytes} for k, c in costs.items()}
    for key in ("round", "all_reduce"):
        report[key]["seconds_per_step"] = step_time + costs[key].seconds / local_steps
    return {**report, "local_steps": local_steps, "step_time": step_time}


def _show(report: dict[str, Any], setting: str) -> None:
    cuts = report["cut_peers"]
    rows = {
        "most neighbours": report["degree"],
        "spectral gap": f"{report['spectral_gap']:#.3g}",
        "rounds to 1e-6": f"{report['rounds']:,}",
        "split by losing": ("any of " * (len(cuts) > 1) + listing(cuts)) or "no single peer",
    }
    if "tau" in report:
        rows["sequence"] = f"tau {report['tau']}, epsilon {report['epsilon']:.2g}"
        rows["paper's assumptions"] = "; ".join(report["violations"]) or "met"
    elif report["recommended_tau"]:
        rows["recommended tau"] = f"{report['recommended_tau']}, for --sequence learned"
    lines = [f"{report['nodes']} peer{'s' * (report['nodes'] > 1)}: {report['name']}"]
    lines += [f"  {label:<22}{value}" for label, value in rows.items()]
    lines += ["", setting, f"  {'':<22}{'models a peer':>14}{'sent a peer':>14}{'time':>12}"]
    for label, key in ("one round", "round"), ("to consensus", "consensus"), ("one all-reduce", "all_reduce"):
        cost = report[key]
        models = f"{cost['models']:,.2f}".rstrip("0").rstrip(".")
        lines.append(f"  {label:<22}{models:>14}{byte_size(cost['bytes']):>14}{_time(cost['seconds']):>12}")
    gossip, all_reduce = (_time(report[key]["seconds_per_step"]) for key in ("round", "all_reduce"))
    lines += [
        "",
        f"a {_time(report['step_time'])} step with its share of the wait, at H = {report['local_steps']}: "
        f"{gossip} with gossip, {all_reduce} with all-reduce",
    ]
    print("\n".join(map(printable, lines)))


def _time(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
