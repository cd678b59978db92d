"""Prints each algorithm's held-out loss and traffic at equal tokens, on the task's own schedule."""

import sys
from dataclasses import replace

from benchmarks.race.entrants import make_parser, open_stadium, parse_entrant
from benchmarks.race.heat import Course, Entrant, Stadium, WorkerError
from benchmarks.race.table import print_table

ALGORITHMS = ["dsgd", "tracking", "push-sum", "diloco", "decoupled-momentum"]
CAPPED = "peer:max_bandwidth=ddp/30"
SYSTEMS = ["alone", "peer", CAPPED, *(f"peer:algorithm={name}" for name in ALGORITHMS)]


def measure(stadium: Stadium, entrant: Entrant, course: Course, seed: int) -> tuple[float, float, float]:
    """The final model's loss, and the mean peer's bytes and steps."""
    with stadium.heat(entrant, course, seed) as heat:
        heat.finish(120 + course.steps * max(20 * course.step_time, 1))
        steps = sum(heat.judge.facts(f"final-{rank}")["steps"] for rank in range(entrant.peers))
        return heat.judge.loss("final-0", averaged=False), heat.bytes_sent(), steps / entrant.peers


def main() -> int:
    parser = make_parser(__doc__, SYSTEMS, steps=600)
    parser.add_argument("--seed", type=int, default=1, help="of the weights and the batches")
    args = parser.parse_args()
    unpadded, rows = Course(steps=args.steps, scheduled=True), []
    with open_stadium(parser, args) as stadium:
        for system in ["ddp", *args.systems]:
            entrant = parse_entrant(system)
            if entrant.system == "ours" and ",lr=" not in system.replace(":", ","):
                entrant = replace(entrant, lr=None)  # the task's own, which is made for its schedule
            if system == "ddp":
                ddp_loss, ddp_bytes, _ = loss, sent, steps = measure(stadium, entrant, unpadded, args.seed)
            else:
                if entrant.settings.get("max_bandwidth") == "ddp/30":
                    rate = ddp_bytes / 30 / (args.steps * args.step_time)
                    entrant.settings["max_bandwidth"] = f"{rate * 8 / 1000:.0f}kbit/s"
                # How much gossip sends a step depends on how long a step takes.
                paced = entrant.system == "ours" and entrant.settings.get("algorithm", "gossip") == "gossip"
                course = replace(unpadded, step_time=args.step_time) if paced else unpadded
                try:
                    loss, sent, steps = measure(stadium, entrant, course, args.seed)
                except WorkerError as error:
                    print(f"{system}: {error}", file=sys.stderr)
                    continue
            gap, share = f"{loss / ddp_loss - 1:+.1%}", f"{sent / ddp_bytes:.3f}"
            rows.append([system, f"{steps:.0f}", f"{loss:.3f}", gap, f"{sent / 1e6:.1f}", share])
            print(*rows[-1], file=sys.stderr)
    print_table(["System", "Steps a peer", "Held-out loss", "Above DDP", "MB a peer", "Of DDP's bytes"], rows)
    return int(len(rows) <= len(args.systems))


if __name__ == "__main__":
    sys.exit(main())
