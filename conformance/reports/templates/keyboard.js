// The matrix is one tab stop, and the arrow keys move within it.
const PAGE_LINES = 10;
const isShown = (element) => !element.closest("[hidden]");
const buttonsIn = (line) => all("button", line).filter(isShown);
let tabStop = rows[0].button;

function moveTabStop(button) {
  tabStop.tabIndex = -1;
  tabStop = button;
  tabStop.tabIndex = 0;
}

function keepTabStopShown() {
  if (!isShown(tabStop)) moveTabStop(rows.find(({ body }) => !body.hidden)?.button ?? tabStop);
}

// A failure's line has one button, and going through it should not lose the column.
let keptColumn = 0;

function buttonBelow(line, distance) {
  const lines = all("tbody:not([hidden]) > tr:not([hidden])", matrix);
  const at = Math.max(0, Math.min(lines.length - 1, lines.indexOf(line) + distance));
  return buttonsIn(lines[at]).findLast((button) => button.parentElement.cellIndex <= keptColumn);
}

function destination({ key, ctrlKey, target }) {
  const line = target.closest("tr");
  const beside = buttonsIn(line);
  if (!line.matches(".fault")) keptColumn = target.parentElement.cellIndex;
  switch (key) {
    case "ArrowLeft": return beside[beside.indexOf(target) - 1] ?? target;
    case "ArrowRight": return beside[beside.indexOf(target) + 1] ?? target;
    case "ArrowUp": return buttonBelow(line, -1);
    case "ArrowDown": return buttonBelow(line, 1);
    case "PageUp": return buttonBelow(line, -PAGE_LINES);
    case "PageDown": return buttonBelow(line, PAGE_LINES);
    case "Home": return ctrlKey ? buttonBelow(line, -Infinity) : beside[0];
    case "End": return ctrlKey ? buttonBelow(line, Infinity) : beside.at(-1);
  }
}

for (const button of all("button", matrix)) button.tabIndex = -1;
moveTabStop(tabStop);
matrix.addEventListener("focusin", ({ target }) => moveTabStop(target));
matrix.addEventListener("keydown", (event) => {
  // With Alt or Command, the arrows are the browser's Back and Forward.
  const button = !event.altKey && !event.metaKey && destination(event);
  if (!button) return;
  event.preventDefault();
  button.focus({ preventScroll: true });
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
});
