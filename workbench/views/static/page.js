// Brings the templates' HTML to life, in the report and in the dashboard alike. It needs filter.js and trace.js.

const PLOT_CONFIG = {
  showSendToCloud: false,
  displaylogo: false,
  typesetMath: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

// `loadPlotly` gives a promise of the library; `tell` hears what was picked. Returns a function that cleans up.
function activate(root, loadPlotly, tell = () => {}) {
  const listening = new AbortController();
  root.addEventListener("click", (event) => onClick(event.target, tell), { signal: listening.signal });
  root.addEventListener("input", (event) => onFilter(event.target), { signal: listening.signal });
  showFirstWrongStep(root);

  // A plot is drawn when it first has a size, so those in closed tabs cost nothing.
  let Plotly;
  const plots = root.querySelectorAll(".plot");
  const sizes = new ResizeObserver(async (entries) => {
    const shown = entries.map((entry) => entry.target).filter((plot) => plot.clientWidth);
    if (shown.length) Plotly = await loadPlotly();
    if (!listening.signal.aborted) shown.forEach((plot) => draw(Plotly, plot, tell));
  });
  plots.forEach((plot) => sizes.observe(plot));
  return () => {
    listening.abort();
    sizes.disconnect();
    plots.forEach((plot) => Plotly?.purge(plot));
  };
}

function draw(Plotly, plot, tell) {
  const width = plot.clientWidth;
  if (!width || plot.layout?.width === width) return;
  if (plot.layout) return Plotly.relayout(plot, { width });
  const { data, layout } = JSON.parse(plot.querySelector("script").textContent);
  Plotly.newPlot(plot, data, { ...layout, width }, PLOT_CONFIG);
  plot.on("plotly_click", ({ points: [{ x, y, customdata, data }] }) => {
    const picks = { layer: { layer: x, expert: customdata }, weight: { layer: x, weight: true }, expert: { layer: y, expert: x }, plan: { plan: customdata } };
    // `meta` says if a trace is from before the fixes.
    if (plot.dataset.click) tell({ ...picks[plot.dataset.click], ...data.meta });
  });
}

function onClick(clicked, tell) {
  const target = clicked.closest("button");
  if (!target) return;
  const { cell, goto, show: column, pane, inspect, deployment, plan, copy, step } = target.dataset;
  if (cell) showCell(target);
  if (goto) goToCell(target);
  if (step !== undefined) showStep(target);
  if (inspect) tell({ label: inspect, before: target.matches("[data-before] *") });
  if (deployment) tell({ deployment: Number(deployment) });
  if (plan) tell({ plan: Number(plan) });
  if (column || pane) pickChoice(target);
  if (copy !== undefined) copyText(target);
}

function pickChoice(choice) {
  const { show: column, pane } = choice.dataset;
  choice.dataset.picked = "";
  for (const button of choice.closest(".choices, table").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button === choice);
  }
  if (column) {
    choice.closest(".map").dataset.column = column;
    applyFilter(choice.closest(".map").querySelector("input"));
  } else {
    const panes = choice.closest(".switch").querySelectorAll(":scope > .pane");
    panes.forEach((one, number) => (one.hidden = number !== Number(pane)));
  }
}

function pickCell(cell) {
  const map = cell.closest(".map");
  cell.dataset.picked = "";
  cell.closest(".towers details")?.setAttribute("open", "");
  map.querySelector(".cell[aria-pressed]")?.removeAttribute("aria-pressed");
  cell.setAttribute("aria-pressed", true);
  map.querySelector(".module-details > :not([hidden])").hidden = true;
  map.querySelector(`[data-of="${cell.dataset.cell}"]`).hidden = false;
}

// The dashboard's status bar sticks to the top, over whatever is scrolled there.
function reveal(element) {
  const bar = element.closest(".fp8-dashboard")?.querySelector(".fp8-news");
  element.style.scrollMarginTop = `${(bar?.offsetHeight ?? 0) + 6}px`;
  element.scrollIntoView({ block: "nearest" });
}

function showCell(cell) {
  pickCell(cell);
  reveal(cell.closest(".map").querySelector(".module-details"));
}

// The details are of the first match, and with no match there are none.
function applyFilter(input) {
  const found = filterMap(input);
  input.closest(".map").querySelector(".module-details").hidden = !found.length;
  if (!input.value.trim() || !found.length) return;
  for (const cell of found) cell.closest(".towers details")?.setAttribute("open", "");
  pickCell(found[0]);
}

// Where the two do not fit on the screen, the box wins.
function onFilter(input) {
  applyFilter(input);
  if (input.value.trim()) reveal(input.closest(".map").querySelector(".module-details"));
  reveal(input);
}

function goToCell(link) {
  const map = link.closest(".diagnosis").querySelector(".map");
  const filter = map.querySelector("input");
  filter.value = "";
  applyFilter(filter);
  const cell = map.querySelector(`[data-cell="${link.dataset.goto}"]`);
  showCell(cell);
  cell.focus();
}

async function copyText(button) {
  const text = button.nextElementSibling;
  getSelection().selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // there is no clipboard over plain HTTP
  }
}
