// Elements and figures. Names come from other machines, so they only ever become text nodes.

export const NONE = "–";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

const orNone = (format) => (value) => (value == null ? NONE : format(value));
const digits = (value, count) =>
  value.toLocaleString("en-US", { minimumSignificantDigits: count, maximumSignificantDigits: count });

export const withoutZeros = (figure) => figure.replace(/\.0+(?!\d)|(\.\d*[1-9])0+(?!\d)/, "$1");

export const whole = orNone((value) => Math.round(value).toLocaleString("en-US"));

export const number = orNone((value) => {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(2);
  return size >= 1000 || Number.isInteger(value) ? whole(value) : digits(value, size < 1 ? 3 : 4);
});

export const bytes = orNone((value) => {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.max(Math.floor(Math.log10(Number(value.toPrecision(3))) / 3), 0), 4);
  return `${power ? digits(value / 1000 ** power, 3) : whole(value)} ${units[power]}`;
});

export const rate = orNone((value) => `${bytes(value)}/s`);

export const delay = orNone((seconds) =>
  seconds < 1 ? `${digits(1000 * seconds, seconds < 0.0995 ? 2 : 3)} ms` : `${digits(seconds, 2)} s`,
);

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { month: "short", day: "numeric" });
export const clock = (seconds) => CLOCK.format(1000 * seconds);
export const day = (seconds) => DAY.format(1000 * seconds);

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// Host names differ at their ends, so the middle goes.
export function shortened(name, most) {
  const letters = [...name];
  const tail = Math.floor(most / 2);
  return letters.length <= most
    ? name
    : [...letters.slice(0, most - tail - 1), "…", ...letters.slice(-tail)].join("");
}

// Sorted, without the missing.
export const known = (values) => values.filter((value) => value != null).sort((a, b) => a - b);

export function median(values) {
  const sorted = known(values);
  const middle = (sorted.length - 1) / 2;
  return sorted.length ? (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2 : null;
}

// Losses first, then in order of name.
export function metricNames(peers) {
  const rank = (name) => (name === "loss" ? 0 : /^acc/.test(name) ? 1 : /loss/.test(name) ? 2 : 3);
  const names = new Set(peers.flatMap((peer) => [...peer.metrics.keys()]));
  return [...names].sort((a, b) => rank(a) - rank(b) || inOrder(a, b));
}
