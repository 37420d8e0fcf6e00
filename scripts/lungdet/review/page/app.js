// The review: which scan and finding are open, and what each key does.

import { changeText, element, findingItem, joined, make, placeItem, say, scanItem, sizeList, verdictOf } from "./panels.js";
import { Saver, getJson } from "./server.js";
import { Viewer } from "./viewer.js";

const TYPES = ["solid", "part-solid", "ground-glass"];
const TYPING_MS = 300;
const MOST_UNDONE = 200;
const FILTERS = {
  all: () => true,
  open: (scan) => ["waiting", "begun"].includes(scan.state),
  flagged: (scan) => scan.state === "unusable" || scan.has_warnings,
};

let worklist = { scans: [] };
let scan = null; // the open one, with the changes that are still on their way
let selected = null; // a row's id
let isAdding = false;
let isBlind = localStorage.blind === "true";
let typing = null; // the timer that will save the comment
const undoStack = JSON.parse(sessionStorage[location.pathname] ?? "[]"); // it outlasts a reload

const viewer = new Viewer(onClick, (error) => refuse(error.message));
const saver = new Saver({ onSaved, onRefused, onState: showSaving });

// Findings are numbered by their score, so a blinded reader gets them from the head down.
function findings(of = scan) {
  const rows = of.rows.filter((row) => row.point);
  return isBlind ? rows.toSorted((a, b) => b.point[2] - a.point[2]) : rows;
}

const current = () => scan?.rows.find((row) => row.id === selected);
const firstOpen = () => findings().find((row) => !verdictOf(row)) ?? findings()[0] ?? scan.rows[0];

const distance = (a, b) => Math.hypot(...a.map((mm, axis) => mm - b[axis]));
const radiusOf = (row) => (Number(row.cells.diameter_mm) || Number(row.cells.box_mm) || 6) / 2;
const placeOf = (growth) => [growth.coordX, growth.coordY, growth.coordZ].map(parseFloat);

// By place, as the review may have its numbers from an earlier run.
function growthByRow() {
  const rows = findings();
  const paired = new Map();
  for (const growth of scan.growth) {
    const away = (row) => distance(row.point, placeOf(growth));
    const [nearest] = rows.filter((row) => away(row) < radiusOf(row) + 1).sort((a, b) => away(a) - away(b));
    if (nearest && !paired.has(nearest)) paired.set(nearest, growth);
  }
  return paired;
}

function marks(of) {
  return findings(of).map((row) => ({
    ...row,
    number: isBlind ? "" : (row.cells.finding ?? ""),
    verdict: verdictOf(row),
    radius: radiusOf(row),
  }));
}

function listed() {
  const words = element("search").value.trim().toLowerCase();
  const matches = (one) => `${one.name} ${one.patient}`.toLowerCase().includes(words);
  const scans = worklist.scans.filter(FILTERS[element("filter").value]).filter(matches);
  return scans.toSorted((a, b) => (b.state === "unusable") - (a.state === "unusable"));
}

async function open(index, row) {
  saveComment();
  const opening = (open.latest = {});
  const [opened] = await Promise.all([getJson(`scans/${index}`), veil("Loading…")]).catch((error) => [veil(error.message, true)]);
  if (!opened || opening !== open.latest) return;
  scan = opened;
  selected = row ?? firstOpen().id;
  isAdding = false;
  history.replaceState(null, "", `#${index}`);
  showWorklist();
  show();
  try {
    if (!(await viewer.open(scan, current()?.point))) return;
    veil("");
    select(current());
    if (opened.earlier !== null) await openEarlier(opened).catch((error) => refuse(`The earlier visit: ${error.message}`));
  } catch (error) {
    if (opening === open.latest) veil(error.message, true);
  }
}

async function openEarlier(later) {
  const earlier = await getJson(`scans/${later.earlier}`);
  const titles = [earlier, later].map((one) => joined(`Visit ${one.visit.visit}`, `day ${one.day}`));
  if (later.index === scan.index) await viewer.openEarlier(earlier.index, marks(earlier), [`Earlier: ${titles[0]}`, titles[1]]);
}

function veil(text, isFailure = false) {
  say("veil", text);
  element("veil").classList.toggle("failed", isFailure);
}

function select(row, { jump = true } = {}) {
  saveComment();
  selected = row?.id;
  if (row?.point && jump) viewer.moveTo(row.point, { recentre: true });
  show();
}

function showWorklist() {
  const { scans, strays } = worklist;
  const finished = scans.filter((one) => ["done", "clear"].includes(one.state)).length;
  const unusable = scans.filter((one) => one.state === "unusable").length;
  const stray = strays && `${strays} rows name no scan here, and are kept`;
  const lines = [`${finished} of ${scans.length} finished`, unusable && `${unusable} without a result`, stray];
  element("total").textContent = lines.filter(Boolean).join("\n");
  Object.assign(element("progress"), { max: scans.length, value: finished });
  element("scans").replaceChildren(...listed().map((one) => scanItem(one, one.index === scan?.index, () => open(one.index))));
  element("scans").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

function show() {
  if (!scan) return;
  const row = current();
  const isUsable = scan.state !== "unusable";
  element("name").textContent = scan.name;
  element("about").textContent = joined(scan.patient, scan.visit?.visit && `visit ${scan.visit.visit}`, scan.day && `day ${scan.day}`, scan.status);
  say("unusable", isUsable ? "" : `This scan is ${scan.status}. Nodules are not ruled out, and verdicts on it are not used as labels. ${scan.error}`);
  const isUnpaired = scan.visit?.visit > 1 && scan.earlier === null && isUsable;
  say("warnings", [scan.warnings, isUnpaired && "No earlier visit is registered with this one."].filter(Boolean).join(" "));

  const paired = growthByRow();
  const shown = new Set(paired.values());
  const items = findings().map((one) => findingItem(one, paired.get(one), { isCurrent: one === row, isBlind, onclick: () => select(one) }));
  for (const growth of scan.growth.filter((one) => one.coordX && !shown.has(one))) {
    const point = placeOf(growth);
    items.push(placeItem(`Nodule ${growth.nodule}`, joined("no finding here", changeText(growth)), () => select({ point })));
  }
  for (const { kind, point } of scan.places) items.push(placeItem(`⚠ ${kind}`, "the place of a warning", () => select({ point })));
  element("findings").replaceChildren(...items);
  element("findings").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  say("next", advice(isUsable));
  showEditor(row, paired.get(row), isUsable);
  viewer.set({ marks: marks(scan), selected });
}

function advice(isUsable) {
  if (isAdding) return "Click on the nodule that was missed. Esc cancels.";
  if (!isUsable || findings().some((row) => !verdictOf(row))) return "";
  if (findings().length) return "Every finding has a verdict. Look for missed nodules before you go on.";
  return scan.rows[0].cells.verdict === "accept" ? "Confirmed: no nodule." : "No findings. Read the scan, then confirm it or add a nodule.";
}

function showEditor(row, growth, isUsable) {
  const cells = row?.cells ?? {};
  const verdict = row && verdictOf(row);
  element("sizes").replaceChildren(...(row?.point ? sizeList(cells, growth, worklist.own_columns) : []));
  element("verdicts").hidden = element("types").hidden = !row?.point;
  element("clear").hidden = !isUsable || findings().length > 0;
  element("reject").textContent = row?.added ? "Remove" : "Reject";
  Object.assign(element("label"), { hidden: !row?.point || worklist.classes.length < 2, value: cells.label });
  element("comment").disabled = !row;
  if (!typing && element("comment").value.trim() !== (cells.comment ?? "")) element("comment").value = cells.comment ?? "";
  element("window").textContent = viewer.window.name;
  element("views").classList.toggle("adding", isAdding);
  const pressed = { mip: viewer.slab > 0, outlines: viewer.outlines, scores: !isBlind, add: isAdding, clear: verdict === "accept" };
  for (const name of ["accept", "reject", "unsure", ...TYPES]) pressed[name] = [verdict, cells.type].includes(name);
  for (const [name, isPressed] of Object.entries(pressed)) button(name).setAttribute("aria-pressed", isPressed);
  button("undo").disabled = !undoStack.length;
}

const button = (action) => document.querySelector(`[data-action=${action}]`);

function showSaving() {
  const count = saver.queue.length;
  const changes = count === 1 ? "Your last change is" : `Your last ${count} changes are`;
  say("failure", saver.failure && `${changes} NOT saved. ${saver.failure} This page keeps trying, and takes no other change meanwhile.`);
  element("saved").textContent = saver.failure ? "Not saved" : count || typing ? "Saving…" : "Saved in reviewed.csv";
  element("comment").readOnly = Boolean(saver.failure);
  element("saved").classList.toggle("failed", Boolean(saver.failure));
}

function refuse(message) {
  element("refusal").firstChild.textContent = message;
  element("refusal").hidden = !message;
}

// The page shows the change at once, so that the next key need not wait for the disk.
function setCell(column, value, row = current()) {
  const was = row?.cells[column] ?? "";
  if (!row || was === value) return;
  row.cells[column] = value;
  saver.save({ scan: scan.index, change: { kind: "set", row: row.id, column, was, value } });
}

function saveComment() {
  if (!typing) return;
  clearTimeout(typing);
  typing = null;
  setCell("comment", element("comment").value.trim());
  showSaving();
}

function onSaved(job, { scan: saved, undo }) {
  const last = undoStack.at(-1);
  const continuesComment = undo.column === "comment" && last?.scan === job.scan && last.change.column === "comment" && last.change.row === undo.row;
  if (continuesComment && !job.isUndo) last.change.was = undo.was;
  else if (!job.isUndo) undoStack.push({ scan: job.scan, change: undo, isUndo: true });
  sessionStorage[location.pathname] = JSON.stringify(undoStack.slice(-MOST_UNDONE));
  worklist.scans[job.scan] = saved;
  showWorklist();
  if (job.scan !== scan.index) return void (job.isUndo && open(job.scan, job.change.row));
  if (saver.queue.length) return;
  scan = saved;
  if (job.change.kind !== "set") viewer.refreshOutlines();
  if (job.isUndo || job.change.kind !== "set") select(scan.rows.find((row) => row.id === undo.row) ?? firstOpen(), { jump: job.change.kind !== "remove" });
  else show();
}

// The reader may have moved on, so the message says where it was.
function onRefused(job, message) {
  const slice = job.scan === scan.index && scan.rows.find((row) => row.id === job.change.row)?.cells.slice;
  refuse(`${joined(worklist.scans[job.scan].name, slice && `slice ${slice}`)}: ${message}`);
  refresh();
}

// Another tab or a spreadsheet may have changed the file.
async function refresh() {
  const index = scan?.index;
  const [all, own] = await Promise.all([getJson("scans/"), scan && getJson(`scans/${index}`)]);
  if (saver.queue.length || typing) return;
  worklist = all;
  if (own && index === scan.index) scan = own;
  showWorklist();
  show();
}

function onClick(point, plane, event) {
  if (isAdding || event.shiftKey) {
    isAdding = false;
    if (!saver.failure) saver.save({ scan: scan.index, change: { kind: "add", point, axis: plane.axis, slab: viewer.slab } });
  }
  viewer.moveTo(point);
  const hit = marks(scan).find((mark) => distance(mark.point, point) < mark.radius + 1);
  select(hit ?? current(), { jump: false });
}

function judge(verdict) {
  const row = current();
  if (!row?.point) return;
  if (verdict === "reject" && row.added) return saver.save({ scan: scan.index, change: { kind: "remove", row: row.id } });
  setCell("verdict", verdict);
  const at = findings().indexOf(row);
  const following = [...findings().slice(at + 1), ...findings().slice(0, at)];
  const next = following.find((one) => !verdictOf(one));
  select(next ?? row, { jump: Boolean(next) });
}

// A change can be undone only once the server has said how.
async function undo() {
  while (saver.queue.length && !saver.failure) await saver.flushed;
  if (undoStack.length && !saver.failure) saver.save(undoStack.pop());
}

function stepFinding(step) {
  const rows = findings();
  if (rows.length) select(rows.at((rows.indexOf(current()) + step) % rows.length));
}

function stepScan(step, isWanted = () => true) {
  const scans = listed();
  const at = scans.findIndex((one) => one.index === scan.index);
  const others = [...scans.slice(at + 1), ...scans.slice(0, Math.max(at, 0))].filter(isWanted);
  if (others.length) open(others.at(step > 0 ? 0 : -1).index);
  else say("next", "No other scan in the list is left.");
}

// These change the review, so they wait for the picture, and stop while a save fails.
const EDITS = {
  ...Object.fromEntries(["accept", "reject", "unsure"].map((verdict) => [verdict, () => judge(verdict)])),
  ...Object.fromEntries(TYPES.map((type) => [type, () => current()?.point && setCell("type", type)])),
  clear: () => element("clear").hidden || setCell("verdict", "accept", scan.rows[0]),
  add: () => (isAdding = !isAdding),
};
const ACTIONS = {
  undo,
  window: () => viewer.nextWindow(),
  mip: () => viewer.toggleSlab(),
  outlines: () => viewer.set({ outlines: !viewer.outlines }),
  scores: () => (localStorage.blind = isBlind = !isBlind),
  plane: () => viewer.nextPlane(),
  fit: () => viewer.zoomBy(0),
  zoomIn: () => viewer.zoomBy(1.5),
  zoomOut: () => viewer.zoomBy(1 / 1.5),
  up: () => viewer.scroll(1),
  down: () => viewer.scroll(-1),
  previous: () => stepFinding(-1),
  next: () => stepFinding(1),
  previousScan: () => stepScan(-1),
  nextScan: () => stepScan(1),
  continue: () => stepScan(1, FILTERS.open),
  comment: () => element("comment").focus(),
  help: () => element("help").showModal(),
  dismiss: () => refuse("") || (isAdding = false),
};
const KEYS = {
  a: "accept", r: "reject", u: "unsure", c: "clear", n: "add", z: "undo", t: "comment",
  1: "solid", 2: "part-solid", 3: "ground-glass",
  w: "window", m: "mip", o: "outlines", b: "scores", v: "plane", f: "fit", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut",
  arrowup: "up", arrowdown: "down", arrowleft: "previous", arrowright: "next",
  pageup: "previousScan", pagedown: "nextScan", enter: "continue", "?": "help", escape: "dismiss",
};

function act(name) {
  if (!scan || (name in EDITS && (saver.failure || !element("veil").hidden))) return;
  saveComment();
  (EDITS[name] ?? ACTIONS[name])();
  if (name !== "continue") show();
}

document.onkeydown = (event) => {
  const name = KEYS[event.key.toLowerCase()];
  if (event.target.matches("input, select, textarea")) {
    if (!["continue", "dismiss"].includes(name) || event.shiftKey) return;
    event.target.blur();
    return event.preventDefault();
  }
  const isShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && name !== "undo");
  if (!name || isShortcut || element("help").open || (event.repeat && name in EDITS)) return;
  event.preventDefault();
  act(name);
};
for (const one of document.querySelectorAll("[data-action]")) one.onclick = () => act(one.dataset.action);
element("search").oninput = showWorklist;
element("filter").onchange = (event) => event.target.blur() || showWorklist();
element("label").onchange = (event) => event.target.blur() || setCell("label", event.target.value);
element("comment").onblur = saveComment;
element("comment").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(saveComment, TYPING_MS);
  showSaving();
};
window.onfocus = () => refresh().catch((error) => refuse(error.message));
window.onbeforeunload = (event) => {
  saveComment();
  if (saver.queue.length) event.preventDefault();
};

try {
  worklist = await getJson("scans/");
  element("label").append(...worklist.classes.map((name, value) => Object.assign(make("option", name), { value })));
  showWorklist();
  await open((worklist.scans[location.hash.slice(1)] ?? listed().find(FILTERS.open) ?? listed()[0]).index);
} catch (error) {
  veil(error.message, true);
}
