// What each control does. A change goes through `go`, so the page, the address and Back stay in step.
const chips = all("#verdicts [value]");
let filters;
let isGoingBack = false; // out of the panel; the browser takes a moment

function showFilters(wanted) {
  if (JSON.stringify(wanted) === JSON.stringify(filters)) return;
  filters = wanted;
  for (const name of ["search", ...MENUS]) {
    if (byId(name).value !== filters[name]) byId(name).value = filters[name];
  }
  const counted = countedVerdicts(filters);
  for (const chip of chips) {
    const count = counted.filter((verdict) => verdict === chip.value).length;
    const isPressed = filters.verdicts.includes(chip.value);
    chip.setAttribute("aria-pressed", isPressed);
    chip.lastElementChild.textContent = figure(count);
    chip.hidden = !count && !isPressed && chip !== document.activeElement;
  }
  byId("reset").hidden = Object.values(filters).every((value) => !value.length);
  filterMatrix(filters);
  filterTree(filters);
  keepTabStopShown();
}

function showProblems(problems, missing) {
  const [notice, offer] = [byId("broken-link"), byId("look-for")];
  notice.hidden = !problems.length;
  notice.firstElementChild.textContent = problems.join(" ");
  offer.hidden = !missing || !rows.some(({ text }) => text.includes(searchable(missing)));
  offer.value = missing ?? "";
  offer.textContent = `Search for “${offer.value}”`;
  if (problems.length) notice.scrollIntoView({ block: "nearest" });
}

function followAddress() {
  const { filters, result, problems, missing } = readAddress();
  showFilters(filters);
  showProblems(problems, missing);
  return showPanel(result);
}

// The letters of a search are one step for Back.
function go(changes, result, isTyping = false) {
  showFilters({ ...filters, ...changes });
  showProblems([]);
  if (!isGoingBack) writeAddress(result, isTyping);
  return showPanel(result);
}

function writeAddress(result, isTyping) {
  const [address, state] = [addressOf(filters, result), { isTyping, hasOpened: Boolean(result) }];
  if (isTyping && history.state?.isTyping) history.replaceState(state, "", address);
  else if (address !== location.href) history.pushState(state, "", address);
}

const openPanel = (result) => go({}, result);

// Closing takes back the step that opened the panel. After a link, there is no such step.
function closePanel() {
  if (!openResult) return;
  showPanel();
  if (isGoingBack) return;
  isGoingBack = Boolean(history.state?.hasOpened);
  if (isGoingBack) history.back();
  else history.replaceState(null, "", addressOf(filters));
}

function onNewAddress() {
  if (isGoingBack) writeAddress(openResult); // in case the reader has gone on meanwhile
  else followAddress();
  isGoingBack = false;
}

function switchColumn(column) {
  const result = openResult.row.results[column];
  history.replaceState(history.state, "", addressOf(filters, result));
  return showPanel(result);
}

// A name or a failure's line opens the worst of its results that the filters let through.
function resultBehind(button) {
  const row = rows.find(({ body }) => body.contains(button));
  if (!button.dataset.columns) return row.results[button.parentElement.cellIndex - 1];
  const shown = resultsOf(row, button).filter(({ cell }) => !cell.hidden);
  return shown.find(matcher(filters)) ?? shown[0];
}

function toggleVerdict({ value }) {
  const others = filters.verdicts.filter((verdict) => verdict !== value);
  go({ verdicts: filters.verdicts.includes(value) ? others : [...others, value] });
}

function clearFilters() {
  go(NO_FILTERS);
  chips.at(-1).focus(); // the button that had the focus is gone
}

// Browsers withhold the clipboard from pages served over plain HTTP. `byHand` then says what to do.
async function copy(button, text, byHand) {
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    button.textContent = byHand();
  }
  setTimeout(() => (button.textContent = button.dataset.label), 2000);
}

function copyCode(button) {
  const code = button.closest(".copyable").querySelector("code");
  copy(button, code.textContent, () => {
    getSelection().selectAllChildren(code);
    return "Selected: now copy";
  });
}

const CLICKS = [
  ["#matrix button", (button) => openPanel(resultBehind(button))],
  ["#modules button", ({ dataset }) => openPanel(rows[dataset.row].results[dataset.column])],
  ["#verdicts [value]", toggleVerdict],
  ["#reset", clearFilters],
  ["#look-for", ({ value }) => go({ ...NO_FILTERS, search: value })],
  ["#panel nav button", ({ dataset }) => switchColumn(dataset.column)],
  [".see-timings", ({ dataset }) => switchColumn(dataset.column).then(scrollToTimings)],
  ["#close", closePanel],
  ["#copy-link", (button) => copy(button, addressOf(NO_FILTERS, openResult), () => "Use the address bar")],
  [".copy", copyCode],
];

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  CLICKS.find(([selector]) => button?.matches(selector))?.[1](button);
});
byId("search").addEventListener("input", ({ target }) => go({ search: target.value }, undefined, true));
for (const name of MENUS) byId(name).addEventListener("change", ({ target }) => go({ [name]: target.value }));
onClickOutside(closePanel);
dialog.addEventListener("cancel", closePanel);
addEventListener("hashchange", onNewAddress);
addEventListener("resize", fitMatrix);
followAddress();
