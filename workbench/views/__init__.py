"""One outline of a result, drawn as terminal text, Markdown, HTML and widgets."""
