// A pane is drawn again as answers come in. What the reader has typed, chosen, opened and focused there is carried over.

// Call it before the HTML is replaced, and what it returns after that.
function rememberControls(root) {
  const before = controlsByName(root);
  const focused = document.activeElement;
  const { selectionStart, selectionEnd, selectionDirection } = focused;
  return () => {
    for (const [name, control] of controlsByName(root)) {
      const old = before.get(name);
      if (!old) continue;
      if (old.matches("details[open] > summary")) control.parentElement.open = true;
      if (old.matches("[data-picked][aria-pressed='true']")) (control.matches(".cell") ? pickCell : pickChoice)(control);
      if (old.matches("input") && old.value) {
        control.value = old.value;
        applyFilter(control);
      }
      if (old !== focused) continue;
      control.focus({ preventScroll: true });
      control.setSelectionRange?.(selectionStart, selectionEnd, selectionDirection);
    }
  };
}

// In the page's order. Namesakes are counted from the end, since a fix puts the earlier map ahead of the present one.
function controlsByName(root) {
  const counts = new Map();
  const named = [...root.querySelectorAll("button, input, summary")].reverse().map((control) => {
    const name = control.dataset.place ?? control.getAttribute("aria-label") ?? control.textContent;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, control];
  });
  return new Map(named.reverse());
}
