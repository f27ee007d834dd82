// The model catalog, and the page of the model named by the URL fragment.

import { fetchJson, getModelUrl } from "./api.js";
import { createPalette, formatName, html, renderCaption, renderError, renderNote, setChildren } from "./dom.js";
import { WIDGETS } from "./widgets.js";

const CARD_TAGS = new Set("p a em strong code pre blockquote ul ol li hr br table thead tbody tr th td".split(" "));
const languageNames = new Intl.DisplayNames("en", { type: "language" });
const getHue = createPalette();

const formatSize = (bytes) => (bytes < 1e5 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
const renderTaskTag = (model) => html("span.task", { "--hue": getHue(model.task) }, formatName(model.task));
const formatLanguages = (model) => model.languages.map(getLanguageName).join(", ");

function getLanguageName(code) {
  try {
    return languageNames.of(code);
  } catch {
    return code; // a card can hold an invalid language code
  }
}

export async function showHub(main) {
  const models = await fetchJson("models");
  const tiles = new Map(models.map((model) => [model, renderTile(model)]));
  const page = html("article.model");
  setChildren(main, renderHero(models), renderCatalog(tiles), page);

  let controller = new AbortController();
  function updateRoute() {
    controller.abort();
    controller = new AbortController();
    const selected = models.find((model) => model.name === getSelectedName());
    main.className = selected ? "selected" : "browsing";
    document.title = selected ? `${selected.name} · rnnhub` : "rnnhub";
    for (const [model, element] of tiles) element.ariaCurrent = model === selected ? "page" : null;
    setChildren(page, selected && renderModelPage(selected, controller.signal));
    tiles.get(selected)?.scrollIntoView({ block: "nearest" });
    scrollTo(0, 0);
  }
  addEventListener("hashchange", updateRoute);
  updateRoute();
}

function getSelectedName() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return "";
  }
}

function renderHero(models) {
  const size = models.reduce((sum, model) => sum + model.size, 0);
  return html(
    "section.hero",
    html("h1", "Small recurrent networks, ", html("em", "ready to try")),
    html(
      "p",
      `${models.length} models in ${formatSize(size)}, all running on this server. Pick one, and start typing.`,
    ),
  );
}

function renderTile(model) {
  const [score] = model.scores;
  return html(
    "a.tile",
    { href: `#${encodeURIComponent(model.name)}`, "--hue": getHue(model.task) },
    renderTaskTag(model),
    html("h2", model.name),
    html("p", model.summary),
    html(
      "div.figures",
      html("span", [formatLanguages(model), formatSize(model.size)].filter(Boolean).join(" · ")),
      score &&
        html("span", { title: `${score.dataset} ${score.split}` }, formatMetric(score), " ", html("b", score.shown)),
    ),
  );
}

const formatMetric = ({ metric }) => (metric.length <= 4 ? metric.toUpperCase() : metric.replaceAll("_", " "));

function renderCatalog(tiles) {
  const models = [...tiles.keys()];
  const renderSelect = (label, values, formatValue) =>
    html(
      "select",
      { "aria-label": label },
      html("option", { value: "" }, `All ${label.toLowerCase()}s`),
      [...new Set(values)].sort().map((value) => html("option", { value }, formatValue(value))),
    );
  const search = html("input", { type: "search", placeholder: "Search models", "aria-label": "Search models" });
  const task = renderSelect(
    "Task",
    models.map((model) => model.task),
    formatName,
  );
  const language = renderSelect(
    "Language",
    models.flatMap((model) => model.languages),
    getLanguageName,
  );
  const emptyMessage = renderNote("No model matches.");

  function applyFilters() {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const [model, element] of tiles) {
      const text = [model.name, model.summary, formatName(model.task), formatLanguages(model)].join(" ").toLowerCase();
      element.hidden = !(
        words.every((word) => text.includes(word)) &&
        ["", model.task].includes(task.value) &&
        ["", ...model.languages].includes(language.value)
      );
    }
    emptyMessage.hidden = [...tiles.values()].some((element) => !element.hidden);
  }
  applyFilters();
  return html(
    "section.catalog",
    html("div.filters", { role: "search", oninput: applyFilters }, search, task, language),
    html("div.tiles", [...tiles.values()], emptyMessage),
  );
}

/** `signal` aborts when the user navigates away. */
function renderModelPage(model, signal) {
  const [score] = model.scores;
  const metadata = [
    formatLanguages(model),
    formatSize(model.size),
    score && `${formatMetric(score)} ${score.shown} on ${score.dataset} ${score.split}`,
    `license: ${model.license}`,
  ];
  const widget = html("section.panel.widget", renderNote("Loading the model…"));
  const card = html("section.panel.card", { hidden: true });
  fetchJson(getModelUrl(model.name), signal)
    .then((details) => {
      setChildren(widget, WIDGETS[details.widget.kind]({ name: model.name, signal, ...details.widget }));
      widget.append(html("p.endpoint", html("b", "POST"), html("code", getModelUrl(model.name).pathname)));
      const isDuplicate = (node) => [model.name, model.summary || model.name].includes(node.children?.join(""));
      const blocks = details.card.filter((node) => !isDuplicate(node));
      setChildren(card, renderCaption("Model card"), blocks.map(renderCardNode)).hidden = !blocks.length;
    })
    .catch((error) => setChildren(widget, renderError(error)));
  return [
    html("a.back", { href: "#" }, "← All models"),
    html("h1", model.name),
    html("p.summary", model.summary),
    html(
      "div.facts",
      renderTaskTag(model),
      metadata.map((value) => value && html("span", value)),
    ),
    widget,
    card,
  ];
}

function renderCardNode(node) {
  if (typeof node === "string") return node;
  const children = node.children.map(renderCardNode);
  const level = /^h([1-6])$/.exec(node.tag)?.[1]; // the page has its own h1
  if (level) return html(`h${Math.min(Number(level) + 1, 6)}`, children);
  if (node.tag === "a") return html("a", { href: node.href, rel: "noreferrer", target: "_blank" }, children);
  if (node.tag === "table") return html("div.scroll", html("table", children));
  return CARD_TAGS.has(node.tag) ? html(node.tag, children) : children;
}
