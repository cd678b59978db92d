// Figures over time, drawn by uPlot: a line a peer, and a mark at each join and death.

import {
  byId,
  clock,
  day,
  html,
  known,
  median,
  metricNames,
  number,
  rate,
  shortened,
  whole,
  withoutZeros,
} from "./text.js";

const BUILT_IN = new Map([
  ["step", { label: "Step", format: whole }],
  ["speed", { label: "Steps a second", format: number, fromZero: true }],
  ["disagreement", { label: "Disagreement", format: number }],
  ["sending", { label: "Traffic out", format: rate, fromZero: true }],
  ["receiving", { label: "Traffic in", format: rate, fromZero: true }],
]);
const CHARTS = 4;
const MOST_LINES = 160;
const LOG_FROM = 15; // the ratio of the largest value to the smallest
const MEDIAN = Symbol("median");

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

class Plot {
  constructor(holder, page) {
    Object.assign(this, { holder, page, plot: null, shape: null, tip: html("div", { class: "tip" }) });
  }

  // A line has a name, values, a stroke and a width. uPlot is rebuilt only when the lines or axes change.
  draw(times, lines, { format, log = false, fromZero = false, counts = false, key = "" }) {
    Object.assign(this, { lines, format });
    const size = { width: this.holder.clientWidth, height: this.holder.clientHeight };
    const shape = JSON.stringify([
      key,
      size,
      log,
      themed("grid"),
      lines.map((line) => [line.stroke, line.width]),
    ]);
    const data = [times, ...lines.map((line) => line.values)];
    if (shape === this.shape) return this.plot.setData(data);
    this.shape = shape;
    this.plot?.destroy();
    const axis = {
      stroke: themed("muted"),
      font: `11px ${themed("font")}`,
      grid: { stroke: themed("grid"), width: 1 },
      ticks: { show: false },
    };
    const paths = counts ? uPlot.paths.stepped({ align: 1 }) : undefined;
    const top = (high) => (counts ? high + Math.max(0.5, high / 10) : 1.08 * high || 1);
    const options = {
      ...size,
      padding: [8, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: {
        x: { range: (_, low, high) => [low, Math.max(high, low + 10)] },
        y: log
          ? { distr: 3, range: (_, low, high) => [low / 1.3, high * 1.3] }
          : fromZero
            ? { range: (_, low, high) => [0, top(high)] }
            : {},
      },
      axes: [
        {
          ...axis,
          size: 24,
          gap: 4,
          space: 76,
          grid: { show: false },
          values: (_, ticks, i, space, step) => ticks.map((time) => tick(time, step)),
        },
        {
          ...axis,
          size: (_, labels) => 14 + 6.4 * Math.max(3, ...(labels ?? []).map((label) => label?.length ?? 0)),
          space: 28,
          values: (_, ticks) =>
            ticks.map(
              log && ticks[0] < 1e-3
                ? (value) => value.toExponential(0)
                : (value) => withoutZeros(format(value)),
            ),
          ...(counts ? { incrs: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192] } : {}),
          ...(log ? { splits: (_, i, low, high) => decades(low, high), filter: (_, ticks) => ticks } : {}),
        },
      ],
      series: [
        {},
        ...lines.map(({ stroke, width, fill }) => ({
          stroke,
          width,
          fill,
          points: { show: false },
          ...(paths ? { paths } : {}),
        })),
      ],
      hooks: { drawAxes: [(plot) => this.markEvents(plot)], setCursor: [(plot) => this.showTip(plot)] },
    };
    this.plot = new uPlot(options, data, this.holder);
    this.plot.over.append(this.tip);
  }

  markEvents(plot) {
    const { ctx, bbox } = plot;
    const colours = new Map([
      ["lost", themed("bad")],
      ["returned", themed("good")],
    ]);
    ctx.save();
    ctx.lineWidth = devicePixelRatio;
    ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
    for (const { time, kind } of this.page.events) {
      if (!colours.has(kind) || time < plot.scales.x.min) continue;
      const x = Math.round(plot.valToPos(time, "x", true)) + 0.5;
      ctx.strokeStyle = colours.get(kind);
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
    }
    ctx.restore();
  }

  showTip(plot) {
    const { idx, left } = plot.cursor;
    this.tip.hidden = idx == null;
    if (idx == null) return;
    const rows = this.lines
      .filter((line) => line.label)
      .map((line) => {
        const value = line.values.slice(0, idx + 1).findLast((value) => value !== undefined);
        return value == null
          ? ""
          : html("p", {}, html("i", { class: line.colour }), line.label, html("b", {}, this.format(value)));
      });
    this.tip.replaceChildren(html("time", {}, clock(plot.data[0][idx])), ...rows);
    this.tip.classList.toggle("left", left > plot.over.clientWidth / 2);
  }
}

const tick = (time, step) => (step >= 43200 ? day(time) : step >= 60 ? clock(time).slice(0, 5) : clock(time));

function decades(low, high) {
  const [first, last] = [Math.ceil(Math.log10(low)), Math.floor(Math.log10(high))];
  const stride = Math.ceil((last - first + 1) / 5);
  const ticks = [];
  for (let power = first - stride; power <= last; power += stride) {
    for (const factor of last - first < 2 ? [1, 3] : [1]) ticks.push(factor * 10 ** power);
  }
  return ticks.filter((value) => low <= value && value <= high);
}

// For uPlot, null breaks a line (the peer was gone) and undefined does not (no news from it yet).
function columns(samples, key) {
  const values = new Map();
  const heard = new Map();
  samples.forEach((sample, at) =>
    sample.names.forEach((name, index) => {
      const value = sample[key]?.[index];
      if (value == null) return;
      if (!values.has(name)) values.set(name, Array(samples.length).fill(null));
      values.get(name)[at] = heard.get(name) === sample.uptime[index] ? undefined : value;
      heard.set(name, sample.uptime[index]);
    }),
  );
  return values;
}

function peerLines(page, samples, key) {
  const { crowded, focus } = page;
  const line = ([name, values]) => {
    const colour = page.colour(name);
    const faint = name !== focus && (crowded || focus !== null);
    const label = (!crowded && colour !== "past") || name === focus ? shortened(name, 20) : null;
    return {
      name,
      label,
      colour,
      values,
      stroke: themed(colour) + (faint ? "48" : ""),
      width: name === focus ? 2.25 : crowded ? 1 : 1.5,
    };
  };
  const lines = [...columns(samples, key)].slice(-MOST_LINES).map(line);
  if (crowded && lines.length) {
    const values = samples.map((sample) => median(sample[key] ?? []));
    lines.push({ name: MEDIAN, label: "median", colour: "ink", values, stroke: themed("ink"), width: 1.75 });
  }
  return lines.sort((a, b) => (a.name === focus) - (b.name === focus));
}

class Chart {
  constructor(page) {
    this.select = html("select", { "aria-label": "What this chart shows" });
    this.note = html("small");
    const holder = html("div", { class: "plot" });
    byId("charts").append(html("div", { class: "card" }, html("h2", {}, this.select, this.note), holder));
    Object.assign(this, { page, plot: new Plot(holder, page), chosen: null, offered: null });
    this.select.addEventListener("change", () => (this.chosen = this.select.value));
  }

  draw(samples, choices, usual) {
    const offered = JSON.stringify([...choices.keys()]);
    if (offered !== this.offered) {
      this.offered = offered;
      this.select.replaceChildren(
        ...[...choices].map(([value, { label }]) => html("option", { value }, shortened(label, 32))),
      );
    }
    const key = choices.has(this.chosen) ? this.chosen : usual;
    if (this.select.value !== key) this.select.value = key;
    const lines = peerLines(this.page, samples, key);
    const values = known(samples.flatMap((sample) => sample[key] ?? []));
    const mayLog = !choices.get(key).fromZero && key !== "step";
    const log = mayLog && values[0] > 1e-20 && values.at(-1) > LOG_FROM * values[0];
    const notes = [
      !values.length && "no figures yet",
      lines.some((line) => line.name === MEDIAN) && "median in bold",
      log && "log scale",
    ];
    this.note.textContent = notes.filter(Boolean).join(" · ");
    this.plot.draw(
      samples.map((sample) => sample.time),
      lines,
      { ...choices.get(key), log, key },
    );
  }
}

let charts, livePlot;

export function drawCharts(page) {
  charts ??= Array.from({ length: CHARTS }, () => new Chart(page));
  livePlot ??= new Plot(byId("live-chart"), page);
  const samples = page.samples.filter((sample) => sample.time >= page.view.time - page.span);
  const metrics = metricNames(page.view.peers).map((label) => [`metric:${label}`, { label, format: number }]);
  const choices = new Map([...metrics, ...BUILT_IN]);
  const usual = [...[...metrics.map(([key]) => key), "step", "speed"].slice(0, 2), "disagreement", "sending"];
  charts.forEach((chart, index) => chart.draw(samples, choices, usual[index]));

  const live = {
    label: "live",
    colour: "c0",
    values: samples.map((sample) => sample.live),
    stroke: themed("c0"),
    fill: `${themed("c0")}22`,
    width: 1.5,
  };
  livePlot.draw(
    samples.map((sample) => sample.time),
    [live],
    { format: whole, fromZero: true, counts: true },
  );
}
