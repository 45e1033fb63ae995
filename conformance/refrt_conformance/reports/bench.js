// Builds the page of bench: for each measure, a row for each model with its interval on a log scale.

const MEASURES = {
  time: ["Time", "The ratio of the quick runs: in each round, of the 10th percentiles."],
  "mean time": ["Mean time", "It shows what slows only some of the runs. It passes unless the estimate itself is beyond the threshold."],
  memory: ["Memory", "The ratio of the processes' peaks."],
};
const LEGEND = "The bar is the confidence interval, grey dots are rounds, and the dashed line is the threshold. Left is better.";
const TICKS = 6;

const tone = (verdict) => verdict.replace(" ", "-");
const badge = (verdict) => make("span", { className: `badge ${tone(verdict)}` }, verdict);
const short = (value) => `${Number(value.toPrecision(4))}`;
const cell = (className, ...content) => make("td", { className }, ...content);
const heading = (...titles) => make("tr", {}, ...titles.map((title) => make("th", {}, title)));
const scrolling = (rows) => make("div", { className: "scroll" }, make("table", {}, ...rows));

// A model is shown without the folders that all of them share.
const paths = report.models.map(({ name }) => name.split("/"));
const shared = paths[0].findIndex((part, depth) => paths.some((path) => path[depth] !== part || depth === path.length - 1));
const model = (name) => make("td", { className: "name model", title: name }, name.split("/").slice(shared).join("/"));

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

// It spans the rounds and the threshold. One wide interval must not flatten the rest, so it may run off the ends.
class Scale {
  constructor(checks) {
    const ends = checks.flatMap(({ interval }) => (interval ? [interval.low, interval.high].map((end) => clamp(end, interval.ratio / 1.5, interval.ratio * 1.5)) : []));
    const logs = [1, ...ends, ...checks.flatMap((check) => [...check.ratios, check.threshold || 1])].map(Math.log);
    const [low, high] = [logs.reduce((a, b) => Math.min(a, b)), logs.reduce((a, b) => Math.max(a, b))];
    const margin = Math.max((high - low) * 0.06, 0.01);
    [this.low, this.high] = [Math.exp(low - margin), Math.exp(high + margin)];
  }

  at(ratio) {
    return `${(100 * Math.log(clamp(ratio, this.low, this.high) / this.low)) / Math.log(this.high / this.low)}%`;
  }

  ticks() {
    const multiples = (low, high, step) => Array.from({ length: Math.floor(high / step) - Math.ceil(low / step) + 1 }, (_, i) => (Math.ceil(low / step) + i) * step);
    if (this.high / this.low > 4) {
      const [low, high] = [Math.log10(this.low), Math.log10(this.high)];
      const powers = multiples(Math.floor(low), high, Math.ceil((high - low) / TICKS));
      const ticks = powers.flatMap((power) => (high - low > 2.5 ? [1] : [1, 2, 5]).map((digit) => digit * 10 ** power));
      return ticks.filter((tick) => this.low <= tick && tick <= this.high);
    }
    return multiples(this.low, this.high, [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1].find((step) => (this.high - this.low) / step <= TICKS));
  }
}

function plot({ verdict, detail, threshold, interval, ratios }, scale) {
  const upright = (kind, ratio) => draw("line", { class: kind, x1: scale.at(ratio), x2: scale.at(ratio), y1: 0, y2: 30 });
  const dot = (kind, ratio, cy, r) => draw("circle", { class: kind, cx: scale.at(ratio), cy, r });
  const parts = [...scale.ticks().map((tick) => upright("tick", tick)), upright("even", 1)];
  if (threshold) parts.push(upright("threshold", threshold));
  parts.push(...ratios.map((ratio) => dot("round", ratio, 24, 2)));
  if (interval) {
    parts.push(draw("line", { class: "interval", x1: scale.at(interval.low), x2: scale.at(interval.high), y1: 13, y2: 13 }));
    if (interval.low < scale.low) parts.push(draw("text", { class: "beyond", x: "0%", y: 13 }, "◀"));
    if (interval.high > scale.high) parts.push(draw("text", { class: "beyond", x: "100%", y: 13 }, "▶"));
    parts.push(dot("estimate", interval.ratio, 13, 5.5));
  }
  return draw("svg", { class: tone(verdict), role: "img" }, draw("title", {}, detail), ...parts);
}

function section([measure, [title, explanation]]) {
  const checks = report.checks.filter((check) => check.measure === measure && check.ratios.length);
  if (!checks.length) return [];
  const scale = new Scale(checks);
  const axis = draw("svg", {}, ...scale.ticks().map((tick) => draw("text", { x: scale.at(tick), y: 20 }, short(tick))));
  const rows = checks.map((check) => {
    const { interval } = check;
    const figures = interval ? [interval.ratio.toFixed(3), `${short(interval.low)} to ${short(interval.high)}`] : ["", "too few rounds"];
    const texts = [...figures, interval?.rounds ?? check.ratios.length].map((text) => cell("", text));
    return make("tr", {}, model(check.model), cell("name", check.against), cell("", badge(check.verdict)), cell("plot", plot(check, scale)), ...texts);
  });
  const table = scrolling([heading("Model", "Against", "Verdict", axis, "Ratio", "Interval", "Rounds"), ...rows]);
  return make("section", {}, make("h2", {}, title), make("p", { className: "hint" }, `${explanation} ${LEGEND}`), table);
}

function times() {
  const rows = report.engines.map((engine) => {
    const durations = ["p10", "median", "p90", "p99", "load", "first_run"].map((key) => duration(engine[key]));
    const memory = engine.peak_memory === null ? "" : `${number(Math.round(engine.peak_memory / 1e6))} MB`;
    const texts = [...durations, number(engine.runs), memory].map((text) => cell("", text));
    return make("tr", {}, model(engine.model), cell("name", `${engine.name} ${engine.version}`), ...texts);
  });
  const titles = heading("Model", "Engine", "p10", "Median", "p90", "p99", "Load", "First run", "Runs", "Memory");
  return rows.length ? [make("h2", {}, "Times"), scrolling([titles, ...rows])] : [];
}

const problems = report.checks.filter((check) => !check.ratios.length && ["fail", "error"].includes(check.verdict));
fill("headline", report.setting);
fill("verdict", report.headline);
document.getElementById("verdict").className = tone(report.verdict);
fill(
  "entries",
  ...report.notes.map((note) => make("li", {}, note)),
  ...problems.map((check) => make("li", {}, badge(check.verdict), ` ${check.model}, ${check.measure}: ${check.detail}`)),
);
fill("plots", ...Object.entries(MEASURES).flatMap(section));
fill("times", ...times());
