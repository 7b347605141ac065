// An audit's tree of modules, which the filters prune as they do the matrix.
const branches = all("#modules details").map((details) => ({ details, startsOpen: details.open }));
const uses = all("#modules button").map((button) => {
  const result = rows[button.dataset.row].results[button.dataset.column];
  const modules = searchable(`${namesAround(button)}\n`);
  result.modules += modules;
  return { button, result, modules };
});

// A use is found by the name of any module that it lies in.
function namesAround(element) {
  const details = element.parentElement.closest("details");
  return details ? `${details.querySelector(".name").textContent} ${namesAround(details)}` : "";
}

function filterTree(filters) {
  const matches = matcher(filters);
  for (const { button, result, modules } of uses) button.hidden = !matches({ ...result, modules });
  for (const { details, startsOpen } of branches) {
    details.hidden = !details.querySelector("button:not([hidden])");
    details.open = startsOpen || filters.search.trim() !== "";
  }
  byId("modules")?.toggleAttribute("hidden", branches.every(({ details }) => details.hidden));
}
