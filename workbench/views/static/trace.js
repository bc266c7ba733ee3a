// Draws one step of a trace from the data that trace_grid.py put in the page. Strings only ever become text nodes.

const TRACE_TICKS = [[0.1, "0.1×"], [1, "limit"], [10, "10×"], [100, "100×"]];
const TRACE_CONTEXT = 4; // tokens
const traceData = new WeakMap();

function showFirstWrongStep(root) {
  for (const { dataset, parentElement } of root.querySelectorAll(".step-details")) {
    if (dataset.first) chooseStep(parentElement.querySelector(`.step[data-step="${dataset.first}"]`));
  }
}

// `button` is a cell, or a finding's link to one.
function showStep(button) {
  const trace = button.closest(".trace");
  const cell = button.matches(".step") ? button : trace.querySelector(`.step[data-step="${button.dataset.step}"]`);
  chooseStep(cell);
  cell.focus({ preventScroll: true });
  trace.querySelector(".step-details").scrollIntoView({ block: "nearest" });
}

function chooseStep(cell) {
  const trace = cell.closest(".trace");
  if (!traceData.has(trace)) traceData.set(trace, JSON.parse(trace.querySelector("script").textContent));
  const { steps, tokens } = traceData.get(trace);
  trace.querySelector(".step[aria-pressed]")?.removeAttribute("aria-pressed");
  cell.setAttribute("aria-pressed", true);
  const parts = cell.dataset.step ? stepDetails(steps[cell.dataset.step], tokens) : [element("p", "", cell.title)];
  trace.querySelector(".step-details").replaceChildren(...parts);
}

function stepDetails(step, tokens) {
  const badge = element("span", "badge", step.wrong ? "✕ wrong" : "✓ within its limit");
  badge.dataset.tone = step.wrong ? "error" : "ok";
  const kernel = step.kernel && element("span", "quiet", "runs ", element("code", "", step.kernel));
  const kept = step.tokens.filter(([at]) => tokens[at]).map(([at, error, limit]) => ({ at, error, limit, ratio: overLimit(error, limit) }));
  const pooled = step.wrong && kept.every(({ ratio }) => ratio <= 1);
  return [
    element("div", "head", element("code", "", step.module), element("b", "", step.step), badge, kernel),
    element("p", "", step.words, pooled ? " No single token is over its own limit, which is wider." : ""),
    element("div", "columns", phaseDetails("Prefill", 0, kept, tokens), phaseDetails("Decoded", 1, kept, tokens)),
    step.channels.length ? channelDetails(step) : "",
  ];
}

function phaseDetails(title, decoded, kept, tokens) {
  const all = [...tokens.keys()].filter((at) => tokens[at][3] === decoded);
  const own = kept.filter(({ at }) => tokens[at][3] === decoded);
  const heading = (words) => element("h4", "", title, " ", element("span", "quiet", words));
  if (!all.length) return element("div", "", heading("The trace has none, so this was not checked."));
  if (!own.length) return element("div", "", heading(`None of these ${all.length} is among the step's kept tokens.`));
  const place = (at) => `prompt ${tokens[at][1]}, position ${tokens[at][2]}`;
  const slots = new Map(all.map((at, slot) => [at, slot]));
  const marks = own.map(({ at, error, limit, ratio }) => ({
    slot: slots.get(at),
    ratio,
    title: `${place(at)}${tokens[at][0] && ` ${JSON.stringify(tokens[at][0])}`}: ${asPercent(error)}, limit ${asPercent(limit)}`,
  }));
  const over = own.filter(({ ratio }) => ratio > 1).length;
  const counts = own.length < all.length ? `Of the worst ${own.length} of ${all.length}, ${over}` : `${over} of ${all.length}`;
  return element("div", "", heading(`${counts} over their limit.`), bars(marks, all.length, place(all[0]), place(all.at(-1))), tokenTable(own, tokens));
}

function tokenTable(own, tokens) {
  const quoted = own.some(({ at }) => tokens[at][0]);
  const figure = (tag, text, more = "") => element(tag, `figure ${more}`, String(text));
  const visible = (text) => text.replaceAll("\n", "↵");
  const rows = own.toSorted((one, other) => other.ratio - one.ratio || one.at - other.at).map(({ at, error, limit, ratio }) => {
    const [text, prompt, position] = tokens[at];
    const context = tokens.slice(Math.max(at - Math.min(position, TRACE_CONTEXT), 0), at).map(([before]) => before).join("");
    const said = quoted ? element("td", "said", visible(context), element("mark", "", visible(text))) : "";
    return element("tr", "", figure("td", prompt), figure("td", position), said, figure("td", asPercent(error), ratio > 1 ? "over" : ""), figure("td", asPercent(limit)));
  });
  const headings = [figure("th", "Prompt"), figure("th", "Position"), quoted ? element("th", "", "Token") : "", figure("th", "Error"), figure("th", "Limit")];
  return element("div", "listed", element("table", "", element("tr", "", ...headings), ...rows));
}

function channelDetails({ channels, width }) {
  const marks = channels.map((value, slot) => ({
    slot,
    ratio: value ?? Infinity,
    title: `channels from ${slot * width}: ${value === null ? "NaN" : `${value} times the limit`}`,
  }));
  const over = marks.filter(({ ratio }) => ratio > 1).length;
  const words = element("span", "quiet", `In groups of ${width}: ${over} of ${marks.length} over their limit.`);
  const last = marks.length > 1 ? `from ${(marks.length - 1) * width}` : "";
  return element("div", "channels", element("h4", "", "By channel ", words), bars(marks, marks.length, "from channel 0", last));
}

// Error over limit, on one logarithmic scale for every step. What is beyond it is cut at the top.
function bars(marks, slots, first, last) {
  const height = (ratio) => `${Math.min(Math.max((Math.log10(ratio) + 1.5) / 3.5, 0), 1) * 100}%`;
  const styled = (made, style) => (Object.assign(made.style, style), made);
  const ticks = TRACE_TICKS.map(([ratio, words]) => styled(element("span", ratio === 1 ? "limit" : "", words), { bottom: height(ratio) }));
  const drawn = marks.map(({ slot, ratio, title }) => {
    const bar = Object.assign(element("i", ratio > 1 ? "over" : ""), { title });
    return styled(bar, { left: `${(100 * slot) / slots}%`, width: `${85 / slots}%`, height: height(ratio) });
  });
  return element("div", "", element("div", "bars", ...ticks, ...drawn), element("div", "ends", element("span", "", first), element("span", "", last)));
}

function overLimit(error, limit) {
  return error === null ? Infinity : error && error / limit;
}

function asPercent(share) {
  return share === null ? "NaN" : share < 10 ? `${(100 * share).toFixed(share < 0.1 ? 2 : 1)}%` : `${share.toPrecision(3)}×`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
