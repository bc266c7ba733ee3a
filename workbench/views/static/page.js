// Brings the templates' HTML to life, in the report and in the dashboard alike. It writes no HTML of its own.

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
  root.addEventListener("input", (event) => filterMap(event.target), { signal: listening.signal });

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
  plot.on("plotly_click", ({ points: [{ x, y }] }) => {
    if (plot.dataset.click === "layer") tell({ layer: x });
    if (plot.dataset.click === "expert") tell({ layer: y, expert: x });
  });
}

function onClick(target, tell) {
  const finding = target.closest("[data-goto]");
  if (finding && !String(getSelection())) return goToCell(finding);
  const { cell, show: column, pane, inspect, copy } = target.dataset;
  if (cell) chooseCell(target);
  if (inspect) tell({ module: Number(inspect) });
  if (column || pane) {
    for (const button of target.parentElement.children) button.setAttribute("aria-pressed", button === target);
  }
  if (column) target.closest(".map").dataset.column = column;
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

function goToCell(finding) {
  const map = finding.closest(".diagnosis").querySelector(".map");
  const filter = map.querySelector("input");
  filter.value = "";
  filterMap(filter);
  const cell = map.querySelector(`[data-cell="${finding.dataset.goto}"]`);
  cell.closest(".towers details")?.setAttribute("open", "");
  chooseCell(cell);
  map.querySelector(".module-details").scrollIntoView({ block: "nearest" });
  cell.focus();
}

function filterMap(input) {
  const map = input.closest(".map");
  const words = input.value.toLowerCase().split(/\s+/);
  let role = "";
  for (const line of map.querySelectorAll(".line:not(.axis), .loose label")) {
    role = line.matches("label") ? "" : line.querySelector(".role").textContent || role;
    for (const cell of line.querySelectorAll(".cell")) {
      const about = `${role} ${cell.title}`.toLowerCase();
      cell.classList.toggle("dim", !words.every((word) => about.includes(word)));
    }
    line.hidden = !line.querySelector(".cell:not(.dim)");
  }
  map.querySelector(".no-match").hidden = Boolean(map.querySelector("button.cell:not(.dim)"));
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
