// The dashboard's one custom widget: HTML from our templates, brought to life by page.js and redraw.js, which are prepended.

// Plotly is 5 MB, so the first pane that needs it asks the kernel, and the whole page shares that copy.
function loadPlotly(model) {
  if (globalThis.fp8Plotly) return globalThis.fp8Plotly;
  return new Promise((resolve) => {
    model.on("msg:custom", function hear(message, [bytes]) {
      if (!message.plotly) return;
      model.off("msg:custom", hear);
      if (!globalThis.fp8Plotly) {
        const module = { exports: {} };
        new Function("module", new TextDecoder().decode(bytes))(module);
        globalThis.fp8Plotly = module.exports;
      }
      resolve(globalThis.fp8Plotly);
    });
    model.send({ plotly: true });
  });
}

function download(name, bytes) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(new Blob([bytes]));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export default {
  initialize({ model }) {
    model.on("msg:custom", (message, [bytes]) => message.download && download(message.download, bytes));
  },
  render({ model, el }) {
    let cleanUp, library;
    function tell(picked) {
      const opensInspector = "layer" in picked || "label" in picked;
      if (opensInspector) el.closest(".widget-tab")?.firstChild.scrollIntoView({ block: "nearest" });
      model.send(picked);
    }
    function show() {
      const restore = rememberControls(el);
      cleanUp?.();
      el.innerHTML = model.get("html");
      cleanUp = activate(el, () => (library ??= loadPlotly(model)), tell);
      restore();
    }
    show();
    model.on("change:html", show);
    return () => cleanUp();
  },
};
