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
  plot.on("plotly_click", ({ points: [{ x, y, customdata }] }) => {
    const picks = { layer: { layer: x }, weight: { layer: x, weight: true }, expert: { layer: y, expert: x }, plan: { plan: customdata } };
    if (plot.dataset.click) tell(picks[plot.dataset.click]);
  });
}

function onClick(clicked, tell) {
  const target = clicked.closest("button");
  if (!target) return;
  const { cell, goto, show: column, pane, inspect, deployment, plan, copy, step } = target.dataset;
  if (cell) showCell(target);
  if (goto) goToCell(target);
  if (step !== undefined) showStep(target);
  if (inspect) tell({ label: inspect });
  if (deployment) tell({ deployment: Number(deployment) });
  if (plan) tell({ plan: Number(plan) });
  if (column || pane) {
    for (const button of target.closest(".choices, table").querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button === target);
    }
  }
  if (column) {
    target.closest(".map").dataset.column = column;
    filterMap(target.closest(".map").querySelector("input"));
  }
  if (pane) {
    const panes = target.closest(".switch").querySelectorAll(":scope > .pane");
    panes.forEach((one, number) => (one.hidden = number !== Number(pane)));
  }
  if (copy !== undefined) copyText(target);
}

function chooseCell(cell) {
  const map = cell.closest(".map");
  map.querySelector(".cell[aria-pressed]")?.removeAttribute("aria-pressed");
  cell.setAttribute("aria-pressed", true);
  map.querySelector(".module-details > :not([hidden])").hidden = true;
  map.querySelector(`[data-of="${cell.dataset.cell}"]`).hidden = false;
}

function showCell(cell) {
  cell.closest(".towers details")?.setAttribute("open", "");
  chooseCell(cell);
  cell.closest(".map").querySelector(".module-details").scrollIntoView({ block: "nearest" });
}

function onFilter(input) {
  const found = filterMap(input);
  if (!input.value.trim() || !found.length) return;
  for (const cell of found) cell.closest(".towers details")?.setAttribute("open", "");
  showCell(found[0]);
}

function goToCell(link) {
  const map = link.closest(".diagnosis").querySelector(".map");
  const filter = map.querySelector("input");
  filter.value = "";
  filterMap(filter);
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
