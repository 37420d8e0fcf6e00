// The worklist and the list of findings. All text goes in through textContent, so none can become markup.

const STATES = { waiting: "", begun: "begun", done: "done", clear: "no nodule" };
const SIZES = [
  ["Size", (cells) => cells.volume_mm3 && `${decimal(cells.diameter_mm)} mm, ${Math.round(cells.volume_mm3)} mm³`],
  ["Axes", (cells) => cells.long_axis_mm && `${decimal(cells.long_axis_mm)} × ${decimal(cells.short_axis_mm)} mm`],
  ["Density", (cells) => cells.mean_hu && `${Math.round(cells.mean_hu)} HU${/true/i.test(cells.calcified) ? ", calcified" : ""}`],
  ["Note", (cells) => cells.note],
];

export const element = (id) => document.getElementById(id);
export const verdictOf = (row) => row.cells.verdict || (row.added ? "accept" : "");
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
const decimal = (text) => Number(text).toFixed(1);

export function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function say(id, text) {
  Object.assign(element(id), { textContent: text, hidden: !text });
}

function item(className, isCurrent, onclick, ...children) {
  const button = Object.assign(make("button", "", `item ${className}`), { onclick, tabIndex: -1 });
  button.setAttribute("aria-current", isCurrent);
  button.append(...children);
  return button;
}

export function scanItem(scan, isCurrent, onclick) {
  const count = scan.findings ? `${scan.judged} of ${scan.findings}` : "no findings";
  const isUsable = scan.state !== "unusable";
  const who = make("small", joined(scan.patient, scan.day && `day ${scan.day}`));
  const name = Object.assign(make("span", scan.name), { title: scan.name });
  if (scan.has_warnings) name.prepend(make("span", "⚠ ", "caution"));
  const state = isUsable ? STATES[scan.state] : scan.status;
  return item(scan.state, isCurrent, onclick, name, make("span", state), who, make("small", isUsable ? count : "no result"));
}

export function findingItem(row, growth, { isCurrent, isBlind, onclick }) {
  const { cells } = row;
  const size = cells.diameter_mm ? `${decimal(cells.diameter_mm)} mm` : "not measured";
  const where = make("small", joined(cells.side, cells.slice && `slice ${cells.slice}`, cells.comment && "✎"));
  if (growth) where.append(" · ", make("span", changeText(growth), growth.change));
  const origin = row.added ? "added" : !isBlind && cells.score ? Number(cells.score).toFixed(2) : "";
  const title = make("span", joined(!isBlind && cells.finding, size, cells.type));
  return item(verdictOf(row), isCurrent, onclick, title, make("span", verdictOf(row)), where, make("small", origin));
}

// A place to look at that is no finding.
export function placeItem(title, detail, onclick) {
  return item("", false, onclick, make("span", title), make("span"), make("small", detail));
}

export function changeText({ change, volume_change_percent: percent }) {
  return `${change.replace("_", " ")}${percent ? ` ${percent > 0 ? "+" : ""}${Math.round(percent)}%` : ""}`;
}

export function sizeList(cells, growth, ownColumns) {
  const entries = SIZES.map(([title, text]) => [title, text(cells)]);
  if (growth) {
    const doubling = growth.doubling_days && `doubles in ${growth.doubling_days} days`;
    entries.splice(1, 0, [`Nodule ${growth.nodule}`, joined(changeText(growth), doubling, growth.note !== cells.note && growth.note)]);
  }
  entries.push(...ownColumns.map((name) => [name, cells[name]]));
  return entries.filter(([, text]) => text).flatMap(([title, text]) => [make("dt", title), make("dd", text)]);
}
