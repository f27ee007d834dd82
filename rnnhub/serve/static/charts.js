// Charts of results. Their colors are in widgets.css.

import { formatPercent, html, renderNote, svg } from "./dom.js";

const canvasContext = document.createElement("canvas").getContext("2d");

export function renderScoreBars(labels, getHue = () => undefined) {
  const renderBar = ({ label, score }) =>
    html(
      "li",
      getHueStyle(getHue(label)),
      html("span", label),
      html("span.bar", { "--share": score }),
      html("span.score", formatPercent(score)),
    );
  return html("ol.bars", labels.map(renderBar));
}

const getHueStyle = (hue) => (hue === undefined ? {} : { "--hue": hue, "--chroma": hue === "none" ? 0 : 1 });

/** Renders a row per target token and a column per source token. */
export function renderAttentionMap({ source, target, weights }) {
  const formatToken = (token) => (token === "\n" ? "⏎" : token.trim());
  const renderCell = (row) => (weight, column) =>
    html("td", {
      "--share": weight,
      title: `${formatToken(target[row])} ← ${formatToken(source[column])}: ${formatPercent(weight)}`,
    });
  return html(
    "div.scroll",
    html(
      "table.attention",
      html(
        "tr",
        html("th"),
        source.map((token) => html("th", { scope: "col" }, html("span", formatToken(token)))),
      ),
      target.map((token, row) =>
        html("tr", html("th", { scope: "row" }, formatToken(token)), weights[row].map(renderCell(row))),
      ),
    ),
  );
}

/** Renders leaves along the bottom, and each node above its children, which precede it in `nodes`. */
export function renderParseTree({ text, nodes }, getHue) {
  const [GAP, MARGIN, MAX_NODES] = [14, 14, 1000];
  if (nodes.length > MAX_NODES) return renderNote("This tree is too large to draw.");
  const characters = [...text];
  const getPhrase = (node) => characters.slice(node.start, node.end).join("");
  canvasContext.font = `15px ${getComputedStyle(document.body).fontFamily}`;

  let width = 0;
  for (const leaf of nodes.filter((node) => !node.children.length).sort((a, b) => a.start - b.start)) {
    const leafWidth = canvasContext.measureText(getPhrase(leaf)).width + GAP;
    Object.assign(leaf, { x: width + leafWidth / 2, level: 0 });
    width += leafWidth;
  }
  for (const node of nodes.filter((item) => item.children.length)) {
    const children = node.children.map((index) => nodes[index]);
    node.x = (children[0].x + children.at(-1).x) / 2;
    node.level = 1 + Math.max(...children.map((child) => child.level));
  }
  const levels = nodes.at(-1).level;
  const step = Math.max(20, Math.min(38, 190 / levels));
  const y = (node) => MARGIN + (levels - node.level) * step;
  const height = levels * step + MARGIN + 38;

  const renderEdge = (parent, child) =>
    svg("path.edge", { d: `M${parent.x},${y(parent)} Q${child.x},${y(parent)} ${child.x},${y(child)}` });
  const renderNode = (node) =>
    svg(
      "circle",
      { cx: node.x, cy: y(node), r: node === nodes.at(-1) ? 11 : 7.5, ...getHueStyle(getHue(node.label)) },
      svg("title", `${getPhrase(node)}\n${node.label} ${formatPercent(node.score)}`),
    );
  return html(
    "div.scroll",
    svg(
      "svg.tree",
      { viewBox: `0 0 ${width} ${height}`, "--width": `${width}px`, role: "img", "aria-label": "The parse tree" },
      nodes.map((node) => node.children.map((index) => renderEdge(node, nodes[index]))),
      nodes.map(renderNode),
      nodes.map((node) => !node.children.length && svg("text", { x: node.x, y: y(node) + 28 }, getPhrase(node))),
    ),
  );
}

export function renderVector(vector) {
  const meanMagnitude = vector.reduce((sum, value) => sum + Math.abs(value), 0) / vector.length || 1;
  const renderBar = (value, x) => {
    const height = Math.tanh(Math.abs(value) / (3 * meanMagnitude)); // tanh keeps an outlier from flattening the rest
    return svg(value < 0 ? "rect.below" : "rect", { x, y: value < 0 ? 0 : -height, width: 0.8, height });
  };
  const box = {
    viewBox: `0 -1 ${vector.length} 2`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "The vector",
  };
  return svg("svg.vector", box, vector.map(renderBar));
}

/** Returns about four round tick values that span `low` to `high`. */
function computeTicks(low, high) {
  const rawStep = (high - low || Math.abs(high) || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.99 * rawStep);
  const first = Math.floor(low / step);
  const count = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length: count }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

/** Coordinates are percentages, so the plot scales to any width while its labels keep their size. */
export function renderForecast(times, { history, forecast, lower, upper }) {
  const finiteValues = [...history, ...lower, ...upper].filter((value) => value !== null);
  const ticks = computeTicks(Math.min(...finiteValues), Math.max(...finiteValues));
  const historyLength = history.length;
  const x = (step) => (100 * step) / (times.length - 1);
  const y = (value) => (100 * (ticks.at(-1) - value)) / (ticks.at(-1) - ticks[0]);
  const toPoints = (values, first) => values.map((value, step) => value !== null && `${x(first + step)},${y(value)}`);
  const joinToHistory = (values) => toPoints([history.at(-1), ...values], historyLength - 1).filter(Boolean);
  // A missing value starts a new subpath.
  const historyPath = toPoints(history, 0).map((point, step, all) =>
    point ? `${all[step - 1] ? "L" : "M"}${point} h0` : "",
  );
  const labeledSteps = new Set([0, Math.floor((times.length - 1) / 2), times.length - 1]);
  return html(
    "div.forecast",
    html(
      "div.values",
      ticks.map((tick) => html("span", tick.toLocaleString("en", { maximumSignificantDigits: 12 }))),
    ),
    svg(
      "svg",
      {
        viewBox: "0 0 100 100",
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": "The history and its forecast",
      },
      svg("rect.future", { x: x(historyLength - 1), width: 100 - x(historyLength - 1), height: 100 }),
      ticks.map((tick) => svg("path.grid", { d: `M0,${y(tick)} h100` })),
      svg("polygon.band", { points: [...joinToHistory(upper), ...joinToHistory(lower).reverse()].join(" ") }),
      svg("path.past", { d: historyPath.join(" ") }),
      svg("polyline.ahead", { points: joinToHistory(forecast).join(" ") }),
    ),
    html(
      "div.times",
      [...labeledSteps].map((step) => html("span", String(times[step]))),
    ),
  );
}
