"""A server against the emulation, token by token."""

from workbench.result import ServerInfo
from workbench.views.figures.style import BLUE, GREY, ORANGE, Plot, axis, figure, log_axis, scatter, text

_FLOOR = 1e-7  # a logarithmic axis has no zero


def server_plot(server: ServerInfo) -> Plot:
    series = (
        ("rounding noise", GREY, "line-ew-open", [token.noise_kl for token in server.by_token]),
        ("prefill", BLUE, "circle", [None if token.decoded else token.kl for token in server.by_token]),
        ("decoding", ORANGE, "diamond", [token.kl if token.decoded else None for token in server.by_token]),
    )
    traces = [
        scatter(
            name,
            y=[None if value is None else max(value, _FLOOR) for value in values],
            text=[text(f", after {token.text!r}") if token.text else "" for token in server.by_token],
            marker={"color": colour, "symbol": symbol, "size": 6, "opacity": 0.75},
            hovertemplate="token %{x}%{text}: KL %{y:.2g}",
        )
        for name, colour, symbol, values in series
    ]
    y = log_axis("KL (nats)", _FLOOR, 10 * max(token.kl or _FLOOR for token in server.by_token) + 1e-3)
    caption = "From the server to the emulation. A sound server stays near the noise."
    return Plot("The server, token by token", caption, figure(traces, axis("token"), y, 300))
