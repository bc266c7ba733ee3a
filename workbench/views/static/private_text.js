// A text field whose text is never in the widget's model, and so never in a saved notebook.

export default {
  render({ model, el }) {
    const rows = model.get("rows");
    const field = document.createElement(rows > 1 ? "textarea" : "input");
    Object.assign(field, rows > 1 ? { rows } : { type: "text" }, {
      id: `fp8-${Math.random().toString(36).slice(2)}`,
      placeholder: model.get("placeholder"),
      autocomplete: "off",
      spellcheck: false,
      oninput: () => model.send({ typed: field.value }),
      onkeydown(event) {
        event.stopPropagation(); // or Jupyter takes the key as a shortcut
        if (event.key === "Enter" && rows === 1) model.send({ event: "submit" });
      },
    });
    const label = document.createElement("label");
    Object.assign(label, { className: "widget-label", htmlFor: field.id, textContent: model.get("description") });
    el.classList.add("jupyter-widgets", "widget-inline-hbox", rows > 1 ? "widget-textarea" : "widget-text");
    el.replaceChildren(label, field);
    model.on("msg:custom", ({ text }) => (field.value = text));
    model.send({ event: "render" });
  },
};
