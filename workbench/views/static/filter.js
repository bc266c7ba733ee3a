// The module map's filter. It takes the legend's words, and names as findings, checkpoints and engines' logs print them.

// Gives the cells that match.
function filterMap(input) {
  const map = input.closest(".map");
  const cells = [...map.querySelectorAll("button.cell")];
  const words = input.value.toLowerCase().split(/\s+/).map(unquoted).filter(Boolean);
  const found = words.reduce((left, word) => matching(left, word, map), cells);
  const kept = new Set(found);
  for (const cell of cells) cell.classList.toggle("dim", !kept.has(cell));
  for (const line of map.querySelectorAll(".line:not(.axis), .loose label")) {
    line.hidden = line.matches(".under") ? line.previousElementSibling.hidden : !line.querySelector(".cell:not(.dim)");
  }
  map.querySelector(".no-match").hidden = found.length > 0;
  return found;
}

function unquoted(word) {
  return word.replace(/^[`'"(]+|[`'"),:;.]+$/g, "");
}

function matching(cells, word, map) {
  const wanted = segments(word.replace(/\.(w13|w2)_\w+$/, ".$1"));
  const named = (parts) => cells.filter((cell) => cell.dataset.names.toLowerCase().split(" ").some((name) => holds(segments(name), parts)));
  let found = word.includes(".") ? named(wanted) : [];
  if (!found.length) found = cells.filter((cell) => described(cell, map).includes(word));
  // A tensor's name goes on past its module's, as in `weight_scale_inv`.
  if (!found.length && /weight|scale|bias|zero|g_idx/.test(wanted.at(-1)) && wanted.length > 1) found = named(wanted.slice(0, -1));
  return found;
}

// Without the wrappers that differ between a checkpoint and an engine, and without an expert's `[3]`.
function segments(name) {
  const parts = name.replace(/\[.*$/, "").split(".");
  return parts.filter((part) => !["model", "language_model", "routed_experts"].includes(part));
}

function holds(name, wanted) {
  const startsAt = (start) => wanted.every((part, at) => start + at < name.length && overlap(part, name[start + at]));
  return wanted.length > 0 && name.some((_, start) => startsAt(start));
}

// A segment is a word, a number, numbers such as `{0-2,5}`, or `*` for any number.
function overlap(one, other) {
  return one === other || spans(one).some(([low, high]) => spans(other).some(([first, last]) => low <= last && first <= high));
}

function spans(part) {
  if (part === "*") return [[0, Infinity]];
  if (!/^\{?\d[\d,-]*\}?$/.test(part)) return [];
  return part.replace(/[{}]/g, "").split(",").map((span) => span.split("-").map(Number)).map((ends) => [ends[0], ends.at(-1)]);
}

function described(cell, map) {
  const { column } = map.dataset;
  const keys = column === "status" ? ["status", "stored"] : ["status", column];
  const legend = keys.map((key) => map.querySelector(`.legend [data-key="${CSS.escape(cell.dataset[key])}"]`)?.textContent);
  return [cell.dataset.role, cell.title, ...legend].join(" ").toLowerCase();
}
