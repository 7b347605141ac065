// The panel that shows one result.
const dialog = byId("detail");
const panel = byId("panel");
const reportTitle = document.title;
let openResult;
let unpackedRow;

function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).text();
}

// With no result, it closes.
async function showPanel(result) {
  openResult = result;
  document.title = result ? `${result.row.op} · ${reportTitle}` : reportTitle;
  if (!result) return dialog.close();
  if (result.row !== unpackedRow) {
    const markup = await unpack(result.row.body.dataset.detail);
    if (result !== openResult) return; // the reader has moved on meanwhile
    fillPanel(result.row, markup);
  }
  const isChosen = (element) => Number(element.dataset.column) === result.column;
  for (const section of all("section", panel)) section.hidden = !isChosen(section);
  for (const tab of all("nav button", panel)) tab.setAttribute("aria-pressed", isChosen(tab));
  if (!dialog.open) {
    // Closing gives the focus back. After a link, it should go to the result's cell.
    if (document.activeElement === document.body) result.button.focus();
    dialog.showModal();
  }
  dialog.style.scrollPaddingTop = `${dialog.firstElementChild.offsetHeight + 8}px`;
  dialog.scrollTop = 0;
}

function fillPanel(row, markup) {
  unpackedRow = row;
  byId("detail-title").textContent = row.op;
  byId("detail-origin").textContent =
    [row.family, row.test, row.call && `call ${row.call}`].filter(Boolean).join(" · ");
  panel.innerHTML = markup; // escaped when the report was written
  for (const term of all(".term", panel)) term.textContent = byId(`term-${term.dataset.term}`).textContent;
}

function scrollToTimings() {
  const title = panel.querySelector("section:not([hidden]) .timings-title");
  title.focus({ preventScroll: true });
  title.scrollIntoView();
}

// A drag that selects text also ends in a click, wherever it is released.
function onClickOutside(action) {
  const isOutside = (event) =>
    event.target === dialog && event.clientX < dialog.getBoundingClientRect().left;
  let beganOutside = false;
  dialog.addEventListener("pointerdown", (event) => (beganOutside = isOutside(event)));
  dialog.addEventListener("click", (event) => {
    // The second click of a double click on a cell lands here too.
    if (beganOutside && isOutside(event) && event.detail < 2) action();
  });
}
