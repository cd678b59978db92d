// The summary tiles, the table of peers and the list of events.

import {
  NONE,
  byId,
  bytes,
  clock,
  counted,
  day,
  delay,
  html,
  known,
  median,
  metricNames,
  number,
  rate,
  shortened,
  whole,
} from "./text.js";

const MOST_NAMES = 4;

const pace = (speed) => (speed == null ? NONE : speed.toFixed(speed < 1 ? 2 : 1));

function tile(label, value, ...detail) {
  return html(
    "div",
    { class: "card tile" },
    html("h2", { title: label }, label),
    html("b", {}, value),
    html("p", {}, ...detail),
  );
}

export function drawTiles({ view }) {
  const live = view.peers.filter((peer) => peer.live);
  const lost = view.peers.filter((peer) => peer.state === "lost").length;
  const spread = (label, values, format) => {
    const sorted = known(values);
    const [low, high] = [format(sorted[0]), format(sorted.at(-1))];
    const detail = low === high ? `on ${counted(sorted.length, "peer")}` : `median; ${low} to ${high}`;
    return tile(label, format(median(values)), sorted.length ? detail : "");
  };
  const speed = median(live.map((peer) => peer.speed));
  const step = tile(
    "Step",
    whole(view.step),
    [view.steps && `of ${whole(view.steps)}`, speed && `${pace(speed)} a second`].filter(Boolean).join(", "),
  );
  if (view.steps) step.append(html("progress", { max: view.steps, value: view.step }));
  const joining = live.filter((peer) => peer.state === "joining").length;
  byId("tiles").replaceChildren(
    tile(
      "Live peers",
      whole(view.live),
      lost
        ? html("span", { class: "lost" }, `${lost} lost`)
        : joining
          ? `${joining} joining`
          : counted(view.links.length, "link"),
    ),
    step,
    ...metricNames(live)
      .slice(0, 2)
      .map((name) =>
        spread(
          name,
          live.map((peer) => peer.metrics.get(name)),
          number,
        ),
      ),
    spread(
      "Disagreement",
      live.map((peer) => peer.disagreement),
      number,
    ),
    tile("Traffic", rate(view.sending), `${bytes(view.bytes_sent)} sent by live peers`),
  );
}

export function drawPeers(page) {
  const { view } = page;
  const trips = (peer) =>
    view.links.filter((link) => link.ends.includes(peer.name)).map((link) => link.round_trip);
  const metric = (name) => (peer) =>
    peer.metrics.get(name) === null ? "NaN" : number(peer.metrics.get(name));
  const figures = [
    ["Step", (peer) => whole(peer.step)],
    ["Steps/s", (peer) => pace(peer.speed)],
    ...metricNames(view.peers).map((name) => [name, metric(name)]),
    ["Disagreement", (peer) => number(peer.disagreement)],
    ["Out", (peer) => rate(peer.sending)],
    ["In", (peer) => rate(peer.receiving)],
    ["Round trip", (peer) => delay(median(trips(peer)))],
  ];
  const row = (peer) =>
    html(
      "tr",
      {
        "data-peer": peer.name,
        class: `${peer.live ? "" : "gone"} ${peer.name === page.focus ? "focus" : ""}`,
      },
      html(
        "th",
        { scope: "row", title: `${peer.name}\n${peer.address ?? "only dials out"}` },
        html("i", { class: page.colour(peer.name) }),
        shortened(peer.name, 28),
      ),
      html("td", { class: "word" }, html("span", { class: `state ${peer.state}` }, peer.state)),
      ...figures.map(([, cell]) => html("td", {}, cell(peer))),
    );
  const heads = figures.map(([name]) => html("th", { title: name }, shortened(name, 20)));
  const lostFirst = [...view.peers].sort((a, b) => (b.state === "lost") - (a.state === "lost"));
  byId("peers").tHead.replaceChildren(
    html("tr", {}, html("th", { class: "word" }, "Peer"), html("th", { class: "word" }, "State"), ...heads),
  );
  byId("peers").tBodies[0].replaceChildren(...lostFirst.map(row));
  const shown = view.peers.filter((peer) => peer.live).length;
  byId("peers-note").textContent =
    shown < view.live
      ? `${shown} of ${whole(view.live)} are shown`
      : "point at one to follow it; click to keep it";
}

export function drawEvents({ events, samples, view }) {
  // Events of one kind at one moment read as one line.
  const groups = [{ time: samples[0].time, kind: "present", names: samples[0].names }];
  for (const event of events) {
    const last = groups.at(-1);
    if (last?.time === event.time && last.kind === event.kind) last.names.push(event.name);
    else groups.push({ ...event, names: [event.name] });
  }
  const line = ({ time, kind, names, step }) => {
    const more = names.length > MOST_NAMES ? ` and ${names.length - MOST_NAMES} more` : "";
    return html(
      "li",
      {},
      html("time", {}, day(time) === day(view.time) ? clock(time) : `${day(time)} ${clock(time)}`),
      html("span", { class: `state ${kind}` }, kind),
      html("span", { class: "names", title: names.join(", ") }, names.slice(0, MOST_NAMES).join(", ") + more),
      html("small", {}, step === undefined ? "" : `step ${whole(step)}`),
    );
  };
  byId("events").replaceChildren(...groups.reverse().map(line));
}
