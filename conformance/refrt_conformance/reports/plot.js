// Builds the page of diff, compare and check.

const MARGIN = { left: 56, right: 14, top: 10, bottom: 26 };
const BAND = 22; // The height of the rows for values that a log scale lacks.
const INSET = 10;
const MAX_TICKS = 10;
const MAX_GAP = 6; // A longer stretch of empty decades is cut out of the scale, so that outliers do not flatten the rest.
const MAX_LABELS = 3;
const LINE = 15;
const LISTED = 10;
const MIN_DRAG = 8;

const greatest = (items, key) => items.reduce((best, item) => (key(item) > key(best) ? item : best));
const rank = (value) => (value === null ? -1 : Number.isNaN(value) ? Infinity : value);
const peak = (point) => Math.max(...point.values.map(rank));
const steps = (first, last, step) => Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, i) => first + i * step);

function shown(value) {
  if (value === null) return "not measured";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "infinite";
  return value === 0 || (value >= 0.01 && value < 1e5) ? `${Number(value.toPrecision(4))}` : value.toExponential(2);
}

// The stretches of powers of ten that hold values, each with its distance from the foot of the scale.
function decades(values) {
  const powers = new Set(values.filter((value) => value > 0 && value < Infinity).map((value) => Math.floor(Math.log10(value))));
  const spans = [];
  for (const power of powers.size ? [...powers].sort((a, b) => a - b) : [0]) {
    const last = spans.at(-1);
    if (last && power - last.high <= MAX_GAP) last.high = power + 1;
    else spans.push({ low: power, high: power + 1, start: last ? last.start + last.high - last.low + 1 : 0 });
  }
  return spans;
}

class Plot {
  constructor({ title, explanation, series, points, limits }) {
    Object.assign(this, { series, limits, hidden: new Set(), current: null });
    this.points = points.map((point, index) => ({ ...point, index, values: point.values.map((v) => v && Number(v)) }));
    this.element = make("section", {}, make("h2", {}, title), make("p", { className: "hint" }, explanation));
    if (this.points.every((point) => peak(point) < 0)) {
      this.element.append(make("p", {}, "No node was measured."));
      return;
    }
    this.svg = draw("svg", { tabindex: 0, role: "application", "aria-label": `${title}. Arrow keys go from node to node.` });
    this.tip = make("div", { className: "tip", ariaLive: "polite" });
    this.reset = make("button", { type: "button", onclick: () => this.zoom(0, points.length - 1) }, "Show all");
    this.element.append(this.legend(), make("div", { className: "frame" }, this.svg, this.tip), this.table());
    this.listen();
  }

  start() {
    if (!this.svg) return;
    this.zoom(0, this.points.length - 1);
    new ResizeObserver(() => this.svg.clientWidth !== this.width && this.render()).observe(this.svg);
  }

  legend() {
    const boxes = this.series.map((name, series) => {
      const onchange = () => {
        if (!this.hidden.delete(series)) this.hidden.add(series);
        this.render();
      };
      return make("label", { className: `series-${series}` }, make("input", { type: "checkbox", checked: true, onchange }), name);
    });
    const limits = this.limits.map(([label]) => make("span", { className: "dashed" }, label));
    const help = make("p", { className: "hint" }, "Point at a node, click to keep it, drag to zoom.");
    return make("div", { className: "legend" }, ...boxes, ...limits, help, this.reset);
  }

  table() {
    const largest = this.points.filter((point) => peak(point) > 0).sort((a, b) => peak(b) - peak(a) || a.index - b.index);
    const rows = largest.slice(0, LISTED).map((point) => {
      const button = make("button", { type: "button", onclick: () => this.pin(point) }, point.name);
      return make("tr", {}, ...[button, point.operator, ...point.values.map(shown)].map((cell) => make("td", {}, cell)));
    });
    const head = make("tr", {}, ...["node", "operator", ...this.series].map((name) => make("th", {}, name)));
    const table = make("div", { className: "scroll" }, make("table", {}, head, ...rows));
    return make("details", { hidden: !rows.length }, make("summary", {}, "The highest nodes"), table);
  }

  zoom(first, last) {
    Object.assign(this, { first, last });
    this.reset.hidden = last - first + 1 === this.points.length;
    this.render();
  }

  dots(point) {
    return point.values.flatMap((value, series) => (value === null || this.hidden.has(series) ? [] : [{ point, series, value }]));
  }

  // Sets the scales x and y, for the dots in view.
  measure() {
    const values = [...this.visible.map((dot) => dot.value), ...this.limits.map(([, value]) => value)];
    this.spans = decades(values);
    this.width = this.svg.clientWidth;
    this.right = this.width - MARGIN.right;
    this.bottom = this.svg.clientHeight - MARGIN.bottom;
    this.bands = [];
    const labels = Math.min(new Set(this.points.map((point) => point.mark).filter(Boolean)).size, MAX_LABELS);
    let [ceiling, floor] = [MARGIN.top + LINE * labels, this.bottom];
    for (const [label, value] of [["NaN", NaN], ["inf", Infinity], ["0", 0]].filter(([, value]) => values.includes(value))) {
      this.bands.push({ label, value, y: value === 0 ? floor - BAND / 2 : ceiling + BAND / 2 });
      if (value === 0) floor -= BAND + INSET;
      else ceiling += BAND + INSET;
    }
    const pitch = (this.right - MARGIN.left - 2 * INSET) / (this.last - this.first + 1);
    this.x = (index) => MARGIN.left + INSET + (index - this.first + 0.5) * pitch;
    this.indexAt = (x) => clamp(Math.floor((x - MARGIN.left - INSET) / pitch) + this.first, this.first, this.last);
    const top = this.spans.at(-1);
    this.height = top.start + top.high - top.low;
    this.level = (power) => {
      const { start, low } = this.spans.findLast((span) => span.low <= power);
      return floor - ((start + power - low) / this.height) * (floor - ceiling);
    };
    this.y = (value) => this.bands.find((band) => Object.is(band.value, value))?.y ?? this.level(Math.log10(value));
    this.radius = clamp(Math.sqrt(pitch) + 1, 1.5, 4);
  }

  render() {
    const points = this.points.slice(this.first, this.last + 1);
    this.visible = points.flatMap((point) => this.dots(point));
    this.measure();
    const dots = draw("g", {});
    for (const dot of this.visible) dots.append(this.circle(dot, `point series-${dot.series}`, dot.series === 1 ? 0.7 : 0));
    const limits = this.limits.map(([, value]) => this.across(this.y(value), "limit"));
    this.cursor = draw("g", {});
    this.svg.replaceChildren(...this.axes(), dots, ...limits, this.marks(points.filter((point) => point.mark)), this.cursor);
    this.show(this.current);
  }

  axes() {
    const beside = (y, text) => draw("text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, text);
    const stride = Math.ceil(this.height / MAX_TICKS);
    const powers = this.spans.flatMap(({ low, high }) => steps(low, high, stride));
    const cuts = this.spans.slice(1).map(({ low }, i) => (this.level(low) + this.level(this.spans[i].high)) / 2);
    const count = this.last - this.first + 1;
    const roundSteps = steps(0, 7, 1).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    const step = roundSteps.find((size) => count / size <= this.width / 90);
    const places = steps(Math.ceil((this.first + 1) / step) * step, this.last + 1, step);
    const below = (x, text, anchor) => draw("text", { x, y: this.bottom + 18, "text-anchor": anchor }, text);
    return [
      ...this.bands.flatMap(({ label, y }) => [
        draw("rect", { class: "band", x: MARGIN.left, y: y - BAND / 2, width: this.right - MARGIN.left, height: BAND }),
        beside(y, label),
      ]),
      ...powers.flatMap((power) => [this.across(this.level(power), "grid"), beside(this.level(power), power ? `1e${power}` : "1")]),
      ...cuts.flatMap((y) => [this.across(y - 2, "cut"), this.across(y + 2, "cut")]),
      ...places.map((place) => below(this.x(place - 1), number(place), "middle")),
      below(MARGIN.left - 8, "node", "end"),
    ];
  }

  // Each marked node gets a ring, unless the value that is meant is missing. The first of each kind gets a line and a label too.
  marks(points) {
    const group = draw("g", {});
    const labelled = new Set();
    for (const point of points) {
      const dots = this.dots(point);
      const isAbsent = point.values.includes(null) && this.limits.some(([, limit]) => peak(point) <= limit);
      if (dots.length && !isAbsent) group.append(this.circle(greatest(dots, (dot) => rank(dot.value)), "mark", 4));
      if (labelled.has(point.mark) || labelled.size === MAX_LABELS) continue;
      const x = this.x(point.index);
      const side = x > this.width / 2 ? -1 : 1;
      const place = { x: x + 6 * side, y: 13 + LINE * labelled.size, "text-anchor": side < 0 ? "end" : "start" };
      const room = Math.max(Math.floor(this.width / 16) - point.mark.length, 8);
      const name = point.name.length > room ? `…${point.name.slice(-room)}` : point.name;
      group.append(this.upright(x, "mark"), draw("text", { class: "label", ...place }, `${point.mark}: ${name}`));
      labelled.add(point.mark);
    }
    return group;
  }

  circle({ point, value }, kind, wider) {
    return draw("circle", { class: kind, cx: this.x(point.index).toFixed(1), cy: this.y(value).toFixed(1), r: this.radius + wider });
  }

  across(y, kind) {
    return draw("line", { class: kind, x1: MARGIN.left, x2: this.right, y1: y, y2: y });
  }

  upright(x, kind) {
    return draw("line", { class: kind, x1: x, x2: x, y1: 2, y2: this.bottom });
  }

  show(point) {
    this.current = point && point.index >= this.first && point.index <= this.last ? point : null;
    this.cursor.replaceChildren();
    this.tip.replaceChildren();
    this.tip.classList.toggle("pinned", this.pinned === point);
    if (!this.current) return;
    const [x, dots] = [this.x(point.index), this.dots(point)];
    this.cursor.append(this.upright(x, "cursor"), ...dots.map((dot) => this.circle(dot, "cursor", 3)));
    const about = [point.operator, `node ${number(point.index + 1)} of ${number(this.points.length)}`, point.mark];
    this.tip.append(
      make("p", {}, make("b", {}, point.name)),
      make("p", { className: "hint" }, about.filter(Boolean).join(" · ")),
      ...this.series.map((name, i) => make("p", {}, make("span", { className: `series-${i}` }, name), `: ${shown(point.values[i])}`)),
    );
    const y = Math.min(this.bottom, ...dots.map((dot) => this.y(dot.value)));
    this.tip.style.left = `${x > this.width / 2 ? x - this.tip.offsetWidth - 14 : x + 14}px`;
    this.tip.style.top = `${clamp(y + 10, 0, this.bottom - this.tip.offsetHeight)}px`;
  }

  pin(point) {
    this.pinned = point;
    if (point && (point.index < this.first || point.index > this.last)) this.zoom(0, this.points.length - 1);
    this.show(point);
  }

  nearest({ x, y }) {
    const closeness = (dot) => -Math.hypot(this.x(dot.point.index) - x, this.y(dot.value) - y);
    return this.visible.length ? greatest(this.visible, closeness).point : null;
  }

  listen() {
    const svg = this.svg;
    const place = (event) => {
      const box = svg.getBoundingClientRect();
      return { x: event.clientX - box.left, y: event.clientY - box.top };
    };
    let pressed = null;
    const isDrag = ({ x }) => pressed !== null && Math.abs(x - pressed) > MIN_DRAG;
    svg.onpointerdown = (event) => (pressed = place(event).x);
    svg.onpointermove = (event) => {
      const at = place(event);
      if (!isDrag(at)) return this.pinned || this.show(this.nearest(at));
      this.pin(null);
      const span = { x: Math.min(at.x, pressed), width: Math.abs(at.x - pressed), y: 0, height: this.bottom };
      this.cursor.append(draw("rect", { class: "selection", ...span }));
    };
    svg.onclick = (event) => {
      const at = place(event);
      if (isDrag(at)) this.zoom(...[pressed, at.x].sort((a, b) => a - b).map(this.indexAt));
      else this.pin(this.pinned === this.nearest(at) ? null : this.nearest(at));
      pressed = null;
    };
    svg.onpointerleave = (event) => {
      if (event.pointerType === "mouse") pressed = null;
      this.show(this.pinned);
    };
    svg.onfocus = () => this.show(this.current ?? this.points.find((point) => point.mark) ?? greatest(this.points, peak));
    svg.onblur = () => this.show(this.pinned);
    svg.onkeydown = (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity }[event.key];
      if (event.key === "Escape") this.pin(null);
      if (move === undefined) return;
      event.preventDefault();
      this.pin(this.points[clamp((this.current?.index ?? this.first) + move, this.first, this.last)]);
    };
  }
}

function entry({ label, tone, text, details }) {
  const lines = [text, ...details].map((line) => make("p", {}, line));
  return make("li", {}, make("span", { className: `badge ${tone}` }, label), make("div", {}, ...lines));
}

document.title = `refrt ${report.command}: ${report.subject}`;
fill("command", `refrt ${report.command}`);
fill("headline", report.subject);
fill("verdict", report.verdict);
document.getElementById("verdict").className = report.tone;
fill("entries", ...report.entries.map(entry));
const plots = report.plots.map((content) => new Plot(content));
fill("plots", ...plots.map((plot) => plot.element));
for (const plot of plots) plot.start();
