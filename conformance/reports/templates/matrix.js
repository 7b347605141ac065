// The matrix as data, and which part of it the filters let through.
"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const numbers = (text) => text?.split(" ").map(Number) ?? [];
const figure = (count) => count.toLocaleString("en");
// The page shows no backticks, and a message pasted from a terminal has them.
const searchable = (text) => text.toLowerCase().replaceAll("`", "");

const matrix = byId("matrix");
const columns = all("#columns th");
const texts = searchable(byId("texts").content.textContent).split("\n");
const shortDtypes = new Map(all("#dtype option").map((option) => [option.value, option.dataset.short]));
const verdictsOf = (verdict) => (verdict === "crash" ? [verdict, "fail"] : [verdict]);
const rows = [...matrix.tBodies].map(readRow);

function readRow(body) {
  const [[heading, ...cells], faults] = [body.rows[0].cells, [...body.rows].slice(1)];
  const { family, test = "", call = "" } = body.dataset;
  const button = heading.firstElementChild;
  const text = searchable(`${heading.textContent} ${family}`);
  const row = { body, button, cells, faults, text, family, test, call, op: button.textContent };
  row.results = cells.map((cell, column) => cell.firstElementChild && readResult(row, column));
  return row;
}

function readResult(row, column) {
  const cell = row.cells[column];
  const button = cell.firstElementChild;
  const { device, dtype } = columns[column].dataset;
  // A device on which everything was skipped has one cell for all its dtypes.
  const dtypes = cell.dataset.dtypes?.split(" ") ?? [dtype];
  return { row, column, cell, button, device, dtype, dtypes, verdicts: verdictsOf(button.className), modules: "" };
}

// The results that a name, or the line of a failure, stands for. The worst comes first.
const resultsOf = (row, button) => numbers(button.dataset.columns).map((at) => row.results[at]);

function mentions({ row, cell, verdicts, device, dtypes, modules }, word) {
  // By their start, or "float16" would find bfloat16.
  const labels = [...verdicts, ...dtypes, ...dtypes.map((dtype) => shortDtypes.get(dtype) ?? "")];
  return (
    row.text.includes(word) ||
    modules.includes(word) ||
    labels.some((label) => label.startsWith(word)) ||
    searchable(device).includes(word) ||
    numbers(cell.dataset.texts).some((at) => texts[at].includes(word))
  );
}

function matcher({ search, device, dtype, family, verdicts }) {
  const words = searchable(search).split(/\s+/).filter(Boolean);
  return (result) =>
    result !== null &&
    (!device || result.device === device) &&
    (!dtype || result.dtypes.includes(dtype)) &&
    (!family || result.row.family === family) &&
    (!verdicts.length || verdicts.some((verdict) => result.verdicts.includes(verdict))) &&
    words.every((word) => mentions(result, word));
}

function showColumns({ device, dtype }) {
  const visible = columns.map(({ dataset }) =>
    (!device || dataset.device === device) && (!dtype || !dataset.dtype || dataset.dtype === dtype));
  const changed = [...columns.keys()].filter((at) => columns[at].hidden === visible[at]);
  if (!changed.length) return;
  const count = visible.filter(Boolean).length;
  matrix.className = count > 8 ? "dense" : count <= 3 ? "wide-cells" : ""; // as in page.html
  for (const at of changed) columns[at].hidden = !visible[at];
  for (const row of rows) {
    for (const at of changed) row.cells[at].hidden = !visible[at];
    for (const fault of row.faults) {
      fault.cells[0].colSpan = count + 1;
      fault.hidden = resultsOf(row, fault.querySelector("button")).every(({ cell }) => cell.hidden);
    }
  }
  for (const place of all("#places [data-device]")) {
    const span = columns.filter((c) => !c.hidden && c.dataset.device === place.dataset.device).length;
    place.hidden = !span;
    place.colSpan = span || 1;
  }
}

function filterMatrix(filters) {
  showColumns(filters);
  const matches = matcher(filters);
  for (const { body, results } of rows) body.toggleAttribute("hidden", !results.some(matches));
  const [shown, total] = [rows.filter(({ body }) => !body.hidden), rows]
    .map((some) => new Set(some.map(({ op }) => op)).size);
  byId("shown").textContent = `${figure(shown)} of ${figure(total)} operator${total === 1 ? "" : "s"}`;
  byId("nothing").hidden = shown > 0;
  fitMatrix();
}

// The verdicts of the results that the other filters let through. A cell may stand for several.
function countedVerdicts(filters) {
  const matches = matcher({ ...filters, verdicts: [] });
  return rows
    .flatMap(({ results }) => results.filter(matches))
    .flatMap((result) => result.dtypes.length > 1
      ? result.dtypes.map((dtype) => ({ ...result, dtypes: [dtype] })).filter(matches)
      : result)
    .flatMap(({ verdicts }) => verdicts);
}

// The frame scrolls by itself only when it must. Focus has to stop short of what sticks to its edges.
function fitMatrix() {
  const frame = byId("frame");
  const [isWide, height, width] =
    [matrix.offsetWidth > frame.clientWidth, matrix.tHead.offsetHeight, matrix.rows[0].cells[0].offsetWidth];
  frame.classList.toggle("sideways", isWide);
  frame.style.scrollPadding = `${height + 4}px 0 0 ${width + 4}px`;
  document.documentElement.style.scrollPaddingTop = `${height + 4}px`;
}
