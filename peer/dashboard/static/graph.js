// The peers on a circle, in order of name so that none moves, and the links between them.

import { byId, delay, known, median, rate, shortened, svg } from "./text.js";

const LINKS_ALL_LABELLED = 7;
const MOST_UPRIGHT = 12; // with more peers the names radiate
const MOST_NAMED = 72;
const MOST_LISTED = 8;
const LABEL = { width: 76, height: 32 };

export function drawGraph(page) {
  const { view, focus } = page;
  const { width, height } = byId("graph").getBoundingClientRect();
  const count = view.peers.length;
  const upright = count <= MOST_UPRIGHT;
  const longest = Math.min(Math.max(...view.peers.map((peer) => [...peer.name].length)), upright ? 20 : 14);
  const margin = upright ? 48 : count > MOST_NAMED ? 24 : 20 + 7 * longest;
  const radii = [width / 2 - (upright ? Math.max(margin, 3.8 * longest) : margin), height / 2 - margin];
  if (!upright) radii.fill(Math.min(...radii));
  else if (count === 4) radii.forEach((radius, axis) => (radii[axis] = 1.25 * radius)); // a square's corners

  const places = new Map(
    view.peers.map((peer, index) => {
      const angle = (2 * Math.PI * (index - (count % 2 ? 0 : 0.5))) / count - Math.PI / 2;
      const reach = count > 1 ? 1 : 0;
      const [x, y] = [
        width / 2 + reach * radii[0] * Math.cos(angle),
        height / 2 + reach * radii[1] * Math.sin(angle),
      ];
      return [peer.name, { x, y, angle }];
    }),
  );
  const fastest = Math.max(1, ...view.links.map((link) => link.rate ?? 0));
  const inFocus = (link) => link.ends.includes(focus);
  const near = new Set(view.links.filter(inFocus).flatMap((link) => link.ends));

  // Short chords bow inwards, clear of the peers between their ends.
  const course = (link) => {
    const [a, b] = link.ends.map((name) => places.get(name));
    const bow = upright ? 0 : 0.55 * (1 - Math.hypot(a.x - b.x, a.y - b.y) / (2 * radii[0])) + 0.15;
    const via = {
      x: ((a.x + b.x) / 2) * (1 - bow) + (bow * width) / 2,
      y: ((a.y + b.y) / 2) * (1 - bow) + (bow * height) / 2,
    };
    return [a, via, b];
  };

  const line = (link) => {
    const [a, via, b] = course(link);
    return svg(
      "path",
      {
        class: `link ${focus === null ? "" : inFocus(link) ? "focus" : "faint"}`,
        d: `M${a.x} ${a.y}Q${via.x} ${via.y} ${b.x} ${b.y}`,
        "stroke-width": 0.75 + ((upright ? 4 : 1.75) * (link.rate ?? 0)) / fastest,
      },
      svg("title", {}, `${link.ends.join(" and ")}: ${rate(link.rate)}, ${delay(link.round_trip)}`),
    );
  };

  const taken = [];
  const label = (link) => {
    const [a, via, b] = course(link);
    const along = (t, axis) => (1 - t) ** 2 * a[axis] + 2 * t * (1 - t) * via[axis] + t ** 2 * b[axis];
    const room = (spot) =>
      Math.min(
        1.1,
        ...taken.map(({ x, y }) =>
          Math.max(Math.abs(x - spot.x) / LABEL.width, Math.abs(y - spot.y) / LABEL.height),
        ),
      );
    const crossesTheMiddle = upright && count > 2 && Math.hypot(via.x - width / 2, via.y - height / 2) < 1;
    const tries = [...(crossesTheMiddle ? [] : [0.5]), 0.3, 0.7, 0.4, 0.6, 0.2, 0.8];
    const spots = tries.map((t) => ({ x: along(t, "x"), y: along(t, "y") }));
    const spot = spots.reduce((best, next) => (room(next) > room(best) ? next : best));
    taken.push(spot);
    return svg(
      "g",
      { class: "figures", transform: `translate(${spot.x} ${spot.y})` },
      svg("rect", { x: -LABEL.width / 2, y: -LABEL.height / 2, ...LABEL, rx: 6 }),
      svg("text", { y: -2 }, rate(link.rate)),
      svg("text", { y: 11, class: "trip" }, delay(link.round_trip)),
    );
  };

  // In a crowd, labels on the links would hide each other. The list goes across the circle from its peer.
  const list = (links) => {
    const rows = links.slice(0, MOST_LISTED).map((link) => [
      shortened(
        link.ends.find((end) => end !== focus),
        longest,
      ),
      rate(link.rate),
      delay(link.round_trip),
    ]);
    if (links.length > MOST_LISTED) rows.push([`and ${links.length - MOST_LISTED} more`, "", ""]);
    const box = { width: 7 * longest + 140, height: 17 * rows.length + 10 };
    const top = height / 2 - box.height / 2 - Math.sign(Math.sin(places.get(focus).angle)) * 0.15 * radii[1];
    const cell = (words, column, row) =>
      svg(
        "text",
        {
          x: [9, box.width - 58, box.width - 9][column],
          y: 17 * (row + 1),
          "text-anchor": column ? "end" : "start",
        },
        words,
      );
    return svg(
      "g",
      { class: "figures list", transform: `translate(${(width - box.width) / 2} ${top})` },
      svg("rect", { ...box, rx: 6 }),
      ...rows.map((cells, row) => svg("g", {}, ...cells.map((words, column) => cell(words, column, row)))),
    );
  };

  const node = (peer) => {
    const { x, y, angle } = places.get(peer.name);
    const size = upright ? 13 : count > 48 ? 4 : 7;
    const left = Math.cos(angle) < 0;
    const where = upright
      ? { y: Math.sin(angle) < -0.01 ? -size - 10 : size + 19, "text-anchor": "middle" }
      : {
          x: (left ? -1 : 1) * (size + 7),
          dy: "0.35em",
          "text-anchor": left ? "end" : "start",
          transform: `rotate(${(angle * 180) / Math.PI + (left ? 180 : 0)})`,
        };
    const named = count <= MOST_NAMED || peer.name === focus;
    const faint = focus !== null && peer.name !== focus && !near.has(peer.name);
    const arm = 0.42 * size;
    return svg(
      "g",
      {
        "data-peer": peer.name,
        class: `node ${peer.live ? "" : "gone"} ${peer.state} ${faint ? "faint" : ""}`,
        transform: `translate(${x} ${y})`,
      },
      svg("title", {}, `${peer.name}: ${peer.state}`),
      svg("circle", { r: size + 5, class: peer.name === view.name ? "halo own" : "halo" }),
      svg("circle", { r: size, class: `dot ${page.colour(peer.name)}` }),
      peer.state === "lost"
        ? svg("path", { d: `M${-arm} ${-arm}L${arm} ${arm}M${-arm} ${arm}L${arm} ${-arm}` })
        : "",
      named ? svg("text", where, shortened(peer.name, longest)) : "",
    );
  };

  const labelled =
    focus === null ? (view.links.length <= LINKS_ALL_LABELLED ? view.links : []) : view.links.filter(inFocus);
  byId("graph").classList.toggle("crowded", !upright);
  byId("graph").replaceChildren(
    ...[...view.links].sort((a, b) => inFocus(a) - inFocus(b)).map(line),
    ...view.peers.map(node),
    ...(upright || focus === null || !labelled.length ? labelled.map(label) : [list(labelled)]),
  );

  const trips = known(view.links.map((link) => link.round_trip));
  const notes = [
    trips.length && `round trip ${delay(median(trips))}, at most ${delay(trips.at(-1))}`,
    view.links.length && view.spectral_gap != null && `spectral gap ${view.spectral_gap.toFixed(2)}`,
  ];
  const chosen = view.peers.find((peer) => peer.name === focus);
  const words = chosen ? [chosen.name, chosen.address ?? "only dials out"] : notes.filter(Boolean);
  byId("links-note").textContent = words.join(" · ") || "none yet";
}
