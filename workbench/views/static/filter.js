// The module map's filter. It takes the legend's words, formats, `layer 17 expert 5 down`, and names as findings,
// checkpoints and engines' logs print them.

const NUMBERED = /\b(layer|expert)s?[\s#=:]*\{?(\d+(?:[,-]\d+)*)\}?/g;

// Gives the cells that match.
function filterMap(input) {
  const map = input.closest(".map");
  const cells = [...map.querySelectorAll("button.cell")];
  const typed = input.value.toLowerCase();
  const placed = [...typed.matchAll(NUMBERED)].reduce((left, [, what, numbers]) => numbered(left, what, numbers), cells);
  const words = typed.replace(NUMBERED, " ").replace(/\bblock \d+, \d+/, "").split(/[\s·]+/).map(unquoted).filter(Boolean);
  const found = words.reduce((left, word) => matching(left, word, map), placed);
  const kept = new Set(found);
  for (const cell of cells) cell.classList.toggle("dim", !kept.has(cell));
  for (const line of map.querySelectorAll(".towers details, .grid, .line:not(.axis), .loose label")) {
    line.hidden = line.matches(".under") ? line.previousElementSibling.hidden : !line.querySelector("button.cell:not(.dim)");
  }
  map.querySelector(".no-match").hidden = found.length > 0;
  return found;
}

function unquoted(word) {
  return word.replace(/^[`'"(]+|[`'"),:;.]+$/g, "");
}

function numbered(cells, what, numbers) {
  return cells.filter((cell) => cell.dataset[what]?.split(" ").some((own) => overlap(numbers, own)));
}

// The closest kind of match wins, so that `up` finds no gate by way of the engine's `gate_up_proj`.
function matching(cells, word, map) {
  if (/^\d+(?:[,-]\d+)*$/.test(word)) return numbered(cells, "layer", word);
  const wanted = segments(word.replace(/\.(w13|w2)_\w+$/, ".$1"));
  const named = (parts) => cells.filter((cell) => cell.dataset.names.toLowerCase().split(" ").some((name) => holds(segments(name), parts)));
  let found = word.includes(".") ? named(wanted) : [];
  if (!found.length) found = cells.filter((cell) => startsWord(described(cell, map), word));
  if (!found.length) found = cells.filter((cell) => startsWord(cell.dataset.names.toLowerCase(), word));
  // A tensor's name goes on past its module's, as in `weight_scale_inv`.
  if (!found.length && /weight|scale|bias|zero|g_idx/.test(wanted.at(-1)) && wanted.length > 1) found = named(wanted.slice(0, -1));
  return found;
}

// So `quantized` does not find `unquantized`, nor `fp4` miss `nvfp4`.
function startsWord(text, word) {
  return text.split(word).slice(0, -1).some((ahead) => !/[a-z0-9]$/.test(ahead) || /^fp\d/.test(word));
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
  const formats = (column === "status" ? ["intent", "stored", "engine"] : [column]).map((key) => cell.dataset[`${key}Words`]);
  return [cell.dataset.words, cell.title, ...legend, ...formats].join(" ").toLowerCase();
}
