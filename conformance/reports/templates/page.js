"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const dialog = byId("detail");
const panel = dialog.firstElementChild;
const columns = all("#columns th");
const chips = all("#verdicts button");
const rows = all("#matrix > tbody").map((body) => {
  const cells = [...body.rows[0].cells].slice(1);
  return { body, cells, verdicts: cells.map((cell) => cell.firstElementChild?.className) };
});
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
let openRow = -1;

function applyFilters() {
  const [device, dtype, family] = ["device", "dtype", "family"].map((id) => byId(id)?.value);
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const wanted = chips.filter(isPressed).map((chip) => chip.value);
  const visible = columns.map(({ dataset }) =>
    (!device || dataset.device === device) && (!dtype || !dataset.dtype || dataset.dtype === dtype));
  columns.forEach((column, at) => {
    if (column.hidden !== visible[at]) return;
    column.hidden = !visible[at];
    for (const row of rows) row.cells[at].hidden = !visible[at];
  });
  for (const place of all("#places [data-device]")) {
    const span = columns.filter((c) => !c.hidden && c.dataset.device === place.dataset.device).length;
    place.hidden = !span;
    place.colSpan = span || 1;
  }
  for (const cell of all(".fault td")) cell.colSpan = visible.filter(Boolean).length + 1;
  let shown = 0;
  for (const { body, verdicts } of rows) {
    const matches =
      (!family || body.dataset.family === family) &&
      words.every((word) => body.dataset.search.includes(word)) &&
      verdicts.some((verdict, at) =>
        verdict && visible[at] && (!wanted.length || wanted.includes(verdict)));
    body.hidden = !matches;
    shown += matches;
  }
  byId("shown").textContent = `${shown} of ${rows.length} shown`;
  byId("nothing").hidden = shown > 0;
  fitMatrix();
}

// A frame that scrolls sideways cannot keep its header in view, so it scrolls only when it must.
function fitMatrix() {
  const frame = byId("frame");
  frame.classList.toggle("sideways", byId("matrix").offsetWidth > frame.clientWidth);
}

function clearFilters() {
  for (const field of all(".filters input, .filters select")) field.value = "";
  for (const chip of chips) chip.setAttribute("aria-pressed", false);
  applyFilters();
}

function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).text();
}

async function openDetail(row, column) {
  // This markup was escaped when the report was written.
  panel.innerHTML = await unpack(rows[row].body.dataset.detail);
  openRow = row;
  if (!dialog.open) dialog.showModal();
  selectColumn(column);
}

function selectColumn(column) {
  const isChosen = (element) => Number(element.dataset.column) === column;
  for (const section of all("section", panel)) section.hidden = !isChosen(section);
  for (const tab of all("nav button", panel)) tab.setAttribute("aria-pressed", isChosen(tab));
  dialog.scrollTop = 0;
  history.replaceState(null, "", `#result-${openRow}-${column}`);
}

function followLink() {
  const [, row, column] = (location.hash.match(/^#result-(\d+)-(\d+)$/) ?? []).map(Number);
  if (rows[row]?.verdicts[column]) openDetail(row, column);
}

async function copy(button) {
  const code = button.closest(".copyable").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from pages served over plain HTTP.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected: now copy";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (target === dialog || button?.matches(".close")) return dialog.close();
  if (!button) return;
  if (button.matches(".copy")) return copy(button);
  if (button.matches("#reset")) return clearFilters();
  if (chips.includes(button)) {
    button.setAttribute("aria-pressed", !isPressed(button));
    return applyFilters();
  }
  const column = Number(button.dataset.column ?? button.parentElement.cellIndex - 1);
  if (dialog.contains(button)) return selectColumn(column);
  const row = button.dataset.row ?? rows.findIndex(({ body }) => body.contains(button));
  openDetail(Number(row), column);
});
dialog.addEventListener("close", () => history.replaceState(null, "", location.href.split("#")[0]));

if (rows.length) {
  document.addEventListener("input", applyFilters);
  addEventListener("resize", fitMatrix);
  addEventListener("hashchange", followLink);
  applyFilters();
  followLink();
}
