// Builds the page of a conformance run.

const RESULTS = Object.keys(report.backends[0].counts);
const BEST_TO_WORST = ["pass", "declined", "unsupported", "timeout", "error", "wrong", "crash"];
const NOT_PASSING = "not passing";
const VERDICTS = report.gated ? ["regression", "new pass", "known"] : [];
const PAGE_SIZE = 200;
const filters = document.getElementById("filters");
let shown = PAGE_SIZE;

const badge = (result) => make("span", { className: `badge ${result}` }, result);
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const distinct = (cases, key) => [...new Set(cases.map((item) => item[key]))].sort(naturally);
const chosen = (name) => filters.elements[name].value;
const outcome = (item) => item.results[chosen("backend")];

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

function drawScores() {
  const titles = ["Backend", ...RESULTS.map(badge), "Score", ""];
  const rows = report.backends.map(({ name, version, counts }) => {
    const parts = RESULTS.map((result) => make("span", { className: result, style: `flex: ${counts[result]}` }));
    const score = `${(Math.floor((1000 * counts.pass) / report.cases.length) / 10).toFixed(1)}%`;
    const cells = [...RESULTS.map((result) => number(counts[result])), score, make("div", { className: "bar" }, ...parts)];
    return make("tr", {}, make("th", {}, `${name} ${version}`), ...cells.map((cell) => make("td", {}, cell)));
  });
  fill("scores", make("tr", {}, ...titles.map((title) => make("th", {}, title))), ...rows);
}

function fitsResultAndText(item) {
  const { result, verdict, detail, reason } = outcome(item);
  const wanted = chosen("result");
  const fitsResult = ["", result, verdict].includes(wanted) || (wanted === NOT_PASSING && result !== "pass");
  const text = [item.name, item.operator, detail, reason ?? ""].join("\n").toLowerCase();
  return fitsResult && text.includes(chosen("text").toLowerCase());
}

function mapCell(cases) {
  if (!cases) return make("td", {});
  const results = cases.map((item) => outcome(item).result);
  const passing = results.filter((result) => result === "pass").length;
  const { operator, dtype } = cases[0];
  const pressed = chosen("operator") === operator && chosen("dtype") === dtype;
  const tally = [...groupBy(results, String)].map(([result, all]) => `${all.length} ${result}`).join(", ");
  const properties = {
    className: BEST_TO_WORST.findLast((result) => results.includes(result)),
    title: `${operator}, ${dtype}: ${tally}`,
    ariaPressed: String(pressed),
    onclick: () => choose(pressed ? { operator: "", dtype: "" } : { operator, dtype, result: "" }),
  };
  const label = passing === cases.length ? number(passing) : `${passing}/${cases.length}`;
  return make("td", {}, make("button", properties, label));
}

// Filters choose the rows. A row always counts all of its cases, so that a cell means the same under any filter.
function drawMap(matching) {
  const byOperator = groupBy(report.cases, (item) => item.operator);
  const operators = distinct(matching, "operator");
  const types = distinct(operators.flatMap((operator) => byOperator.get(operator)), "dtype");
  const rows = operators.map((operator) => {
    const byType = groupBy(byOperator.get(operator), (item) => item.dtype);
    return make("tr", {}, make("th", { title: operator }, operator), ...types.map((type) => mapCell(byType.get(type))));
  });
  const head = make("tr", {}, make("th", {}), ...types.map((type) => make("th", {}, make("span", {}, type))));
  fill("map", make("thead", {}, head), make("tbody", {}, ...rows));
}

function caseEntry(item, open) {
  const { result, verdict } = outcome(item);
  const notes = [item.operator, item.dtype, ...(VERDICTS.includes(verdict) ? [verdict] : [])].join(" · ");
  const summary = make("summary", {}, badge(result), make("span", {}, item.name), make("small", {}, notes));
  const body = Object.entries(item.results).flatMap(([backend, own]) => [
    make("p", {}, `${backend} `, badge(own.result), own.reason ? ` Known: ${own.reason}` : ""),
    own.worsening ? make("pre", {}, own.worsening) : "",
    own.detail ? make("pre", {}, own.detail) : "",
  ]);
  return make("details", { open }, summary, ...body);
}

function drawCases(matching) {
  const rank = (item) => BEST_TO_WORST.indexOf(outcome(item).result) + 10 * (outcome(item).verdict === "regression");
  const cases = matching
    .filter((item) => ["operator", "dtype"].every((key) => ["", item[key]].includes(chosen(key))))
    .sort((a, b) => rank(b) - rank(a));
  fill("count", `${number(cases.length)} of ${number(report.cases.length)}, worst first.`);
  const isOpen = (item, position) => position < 3 && outcome(item).result !== "pass";
  fill("cases", ...cases.slice(0, shown).map((item, position) => caseEntry(item, isOpen(item, position))));
  document.getElementById("more").hidden = cases.length <= shown;
}

function drawOmitted() {
  const entries = Object.entries(report.omitted);
  const groups = [...groupBy(entries, ([, reason]) => reason)].map(([reason, all]) =>
    make("details", {}, make("summary", {}, `${number(all.length)}: ${reason}`), all.map(([name]) => name).join(", ")),
  );
  fill("omitted", make("summary", {}, `Without a case: ${number(entries.length)}`), ...groups);
  document.getElementById("omitted").hidden = entries.length === 0;
}

function drawChanges() {
  const line = ({ backend, case: name, before, after }) =>
    make("p", {}, before ? badge(before) : "absent", " → ", after ? badge(after) : "absent", ` ${name} on ${backend}`);
  const groups = [...groupBy(report.changes ?? [], (change) => change.trend)].map(([trend, all]) =>
    make("details", { open: ["worse", "gone"].includes(trend) }, make("summary", {}, `${number(all.length)} ${trend}`), ...all.map(line)),
  );
  fill("changes", make("summary", {}, "Changes since the earlier run"), ...groups);
  Object.assign(document.getElementById("changes"), { hidden: groups.length === 0, open: true });
}

function draw() {
  const matching = report.cases.filter(fitsResultAndText);
  drawMap(matching);
  drawCases(matching);
}

// The address keeps the filters, so that a view can be sent to someone.
function choose(values) {
  for (const [name, value] of Object.entries(values)) {
    const field = filters.elements[name];
    if (field?.name === name) field.value = value;
  }
  filters.elements.backend.value ||= report.backends[0].name;
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData(filters)].filter(([, value]) => value))}`);
  shown = PAGE_SIZE;
  draw();
}

function offer(name, values, all) {
  const options = values.map((value) => new Option(value, value));
  filters.elements[name].replaceChildren(...(all ? [new Option("all", "")] : []), ...options);
}

offer("backend", report.backends.map((backend) => backend.name), false);
offer("result", [NOT_PASSING, ...VERDICTS, ...RESULTS], true);
offer("operator", distinct(report.cases, "operator"), true);
offer("dtype", distinct(report.cases, "dtype"), true);
filters.oninput = () => choose({});
filters.onsubmit = (event) => event.preventDefault();
document.getElementById("clear").onclick = () => choose({ result: "", operator: "", dtype: "", text: "" });
document.getElementById("more").onclick = () => {
  shown += PAGE_SIZE;
  draw();
};
fill("headline", report.headline);
fill("notes", ...report.notes.map((note) => make("p", { className: "hint" }, note)));
drawScores();
drawChanges();
drawOmitted();
choose(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
