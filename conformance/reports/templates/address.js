// The address holds the filters and the open result, by name: #dtype=float32&op=mm&on=cpu&in=float32
const MENUS = ["device", "dtype", "family"];
const NO_FILTERS = { search: "", device: "", dtype: "", family: "", verdicts: [] };
const FIELDS = ["search", ...MENUS, "verdict", "op", "test", "call", "on", "in"];

function addressOf({ verdicts, ...filters }, result) {
  const fields = [...Object.entries(filters), ...verdicts.map((verdict) => ["verdict", verdict])];
  if (result) {
    const { op, test, call } = result.row;
    fields.push(...Object.entries({ op, test, call, on: result.device, in: result.dtype }));
  }
  const hash = new URLSearchParams(fields.filter(([, value]) => value)).toString();
  return location.href.split("#")[0] + (hash && `#${hash}`);
}

// `problems` has a sentence for each part of the address that matches nothing in this report.
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const problems = [];
  if (fields.size && !FIELDS.some((name) => fields.has(name))) {
    problems.push("This link matches nothing in this report.");
  }
  const offered = (name, controls) => fields.getAll(name).filter((value) => {
    const exists = all(controls).some((control) => control.value === value);
    if (!exists) problems.push(`This report has no ${name} “${value}”, so the link's filter is left out.`);
    return exists;
  });
  const filters = { ...NO_FILTERS, search: fields.get("search") ?? "" };
  for (const name of MENUS) filters[name] = offered(name, `#${name} option`)[0] ?? "";
  filters.verdicts = offered("verdict", "#verdicts [value]");

  const link = Object.fromEntries(fields);
  const result = fields.has("op") ? linkedResult(link) : undefined;
  if (fields.has("op") && !result) problems.push(`This link is to ${described(link)}, which is not in this report.`);
  return { filters, result, problems, missing: result ? undefined : link.op };
}

function linkedResult({ op, test = "", call = "", on, in: dtype }) {
  const row = rows.find((other) => other.op === op && other.test === test && other.call === call);
  // A merge may add the machine to a device's name.
  const isOn = ({ device }) => !on || device === on || device.startsWith(`${on} (`);
  return row && resultsOf(row, row.button).find((result) => isOn(result) && (!dtype || result.dtypes.includes(dtype)));
}

function described({ op, test, call, on, in: dtype }) {
  const parts = [`“${op}”`, test && `from ${test}`, call && `(call ${call})`, on && `on ${on}`, dtype && `in ${dtype}`];
  return parts.filter(Boolean).join(" ");
}
