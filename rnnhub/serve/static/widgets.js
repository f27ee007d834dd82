// Each widget takes its handler's `get_widget_settings()`, the model's `name`, and a `signal` that aborts on navigation.

import { predict, predictWithWarnings, streamEvents } from "./api.js";
import { createTranscriptWidget } from "./audio.js";
import { renderAttentionMap, renderForecast, renderParseTree, renderScoreBars, renderVector } from "./charts.js";
import { createPalette, formatPercent, html, renderCaption, renderError, renderNote, setChildren } from "./dom.js";

const DEBOUNCE_MS = 120;
const MAX_PLOTS = 8;

export const WIDGETS = {
  entities: createEntitiesWidget,
  scores: createScoresWidget,
  generation: createGenerationWidget,
  translation: createTranslationWidget,
  tree: createTreeWidget,
  vectors: createVectorsWidget,
  forecast: createForecastWidget,
  sequence: createSequenceWidget,
  transcript: createTranscriptWidget,
};

/**
 * Creates a text area that calls `update(text, showOutput, signal)` whenever it or a control changes.
 * The previous call is aborted, so a stale response never replaces a newer one.
 */
function createLiveInput(widget, update, { controls = [], label = "Type something", table = false } = {}) {
  const input = html(table ? "textarea.table" : "textarea", { "aria-label": label, dir: "auto", spellcheck: "false" });
  const output = html("div.output", { "aria-live": "polite" });
  const time = html("span.time");
  input.value = widget.example;
  let controller, timer;

  function cancelUpdate() {
    clearTimeout(timer);
    controller?.abort();
  }
  async function runUpdate() {
    const { signal } = (controller = new AbortController());
    const start = performance.now();
    const showOutput = (...children) => signal.aborted || setChildren(output, children);
    try {
      if (input.value.trim()) await update(input.value, showOutput, signal);
      else showOutput(renderNote("The result appears here as you type."));
    } catch (error) {
      showOutput(renderError(error));
    }
    if (signal.aborted) return;
    output.ariaBusy = "false";
    time.textContent = input.value.trim() && `${Math.round(performance.now() - start)} ms`;
  }
  function scheduleUpdate() {
    cancelUpdate();
    output.ariaBusy = "true";
    timer = setTimeout(runUpdate, DEBOUNCE_MS);
  }
  widget.signal.addEventListener("abort", cancelUpdate);
  scheduleUpdate();
  return [
    html("div.heading", renderCaption(label), time),
    html("div.form", { oninput: scheduleUpdate }, input, controls.length > 0 && html("div.controls", controls)),
    output,
  ];
}

function createSlider(label, attributes, formatValue = String) {
  const input = html("input", {
    type: "range",
    ...attributes,
    oninput: () => setChildren(value, formatValue(input.value)),
  });
  const value = html("output", formatValue(input.value));
  return [html("label.slider", label, input, value), () => Number(input.value)];
}

function createEntitiesWidget(widget) {
  const getHue = createPalette();
  return createLiveInput(widget, async (text, showOutput, signal) => {
    const result = await predict(widget.name, text, widget.parameters, signal);
    const { intent, score, slots } = widget.parameters.intent ? result : { slots: result };
    const characters = [...text]; // offsets count code points, but string indices count UTF-16 units
    const sliceText = (start, end) => characters.slice(start, end).join("");
    const spans = slots.map(({ entity_group: label, start, end, score }, index) => [
      sliceText(slots[index - 1]?.end ?? 0, start),
      html("mark", { "--hue": getHue(label), "data-label": label, title: formatPercent(score) }, sliceText(start, end)),
    ]);
    showOutput(
      html("p.prose.tagged", { dir: "auto" }, spans, sliceText(slots.at(-1)?.end ?? 0)),
      !slots.length && renderNote("Nothing found."),
      intent && [renderCaption("Intent"), renderScoreBars([{ label: intent, score }])],
    );
  });
}

function createScoresWidget(widget) {
  return createLiveInput(widget, async (text, showOutput, signal) => {
    const [labels] = await predict(widget.name, text, { top_k: 10 }, signal);
    showOutput(renderScoreBars(labels));
  });
}

function createGenerationWidget(widget) {
  const [temperatureSlider, getTemperature] = createSlider("Temperature", { min: 0, max: 1.5, step: 0.1, value: 0.8 });
  const [lengthSlider, getMaxTokens] = createSlider("Tokens", {
    min: 10,
    max: 1000,
    step: 10,
    value: widget.parameters.max_new_tokens,
  });
  let seed = 0;
  const resampleButton = html("button", { onclick: incrementSeed }, "Write another");
  function incrementSeed() {
    seed += 1;
    resampleButton.dispatchEvent(new Event("input", { bubbles: true }));
  }
  async function update(text, showOutput, signal) {
    const continuation = html("span.continuation");
    const paragraph = html("p.prose.generated", { dir: "auto" }, text, continuation);
    const parameters = { temperature: getTemperature(), max_new_tokens: getMaxTokens(), seed };
    for await (const { index, token } of streamEvents(widget.name, text, parameters, signal)) {
      if (index === 0) showOutput(paragraph);
      continuation.append(token.text);
    }
  }
  return createLiveInput(widget, update, {
    label: "Type a prompt",
    controls: [temperatureSlider, lengthSlider, resampleButton],
  });
}

function createTranslationWidget(widget) {
  return createLiveInput(widget, async (text, showOutput, signal) => {
    const [{ translation_text, attentions = [] }] = await predict(widget.name, text, widget.parameters, signal);
    showOutput(
      html("p.prose", { dir: "auto" }, translation_text),
      attentions.length > 0 && renderCaption("Attention weights"),
      attentions.slice(0, MAX_PLOTS).map(renderAttentionMap),
    );
  });
}

function createTreeWidget(widget) {
  const getHue = createPalette();
  return createLiveInput(widget, async (text, showOutput, signal) => {
    const [[labels], parse] = await Promise.all([
      predict(widget.name, text, {}, signal),
      predict(widget.name, text, { tree: true }, signal),
    ]);
    const getLabelHue = (label) => SENTIMENT_HUES.get(label) ?? getHue(label);
    showOutput(
      renderParseTree(parse, getLabelHue),
      renderCaption("The whole text"),
      renderScoreBars(labels, getLabelHue),
    );
  });
}

// "none" is the CSS hue of gray.
const SENTIMENT_HUES = new Map([
  ["very negative", 18],
  ["negative", 55],
  ["neutral", "none"],
  ["positive", 165],
  ["very positive", 245],
]);

function createVectorsWidget(widget) {
  const computeDotProduct = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  const computeCosine = (a, b) =>
    computeDotProduct(a, b) / (Math.sqrt(computeDotProduct(a, a) * computeDotProduct(b, b)) || 1);
  async function update(text, showOutput, signal) {
    const lines = text.split("\n").filter((line) => line.trim());
    const results = await predict(widget.name, lines, widget.parameters, signal);
    const embeddings = results.map((result) => result.vector ?? result);
    const renderRow = (vector, index) => [
      html(
        "div.heading",
        html("p.prose", { dir: "auto" }, results[index].reconstruction_text ?? lines[index]),
        index > 0 && html("span.similarity", `${computeCosine(embeddings[0], vector).toFixed(2)} like the first`),
      ),
      renderVector(vector),
    ];
    const decoded = "reconstruction_text" in results[0] ? ", and the text decoded from them" : "";
    showOutput(renderCaption(`${embeddings[0].length} numbers a line${decoded}`), embeddings.map(renderRow));
  }
  return createLiveInput(widget, update, { label: "Type a text, and others below it to compare" });
}

/** Creates a text area with a file loader. `update` receives an array of numbers, or a table's text. */
function createNumericInput(widget, update, controls = []) {
  const fileInput = html("input", { type: "file", accept: ".csv,.tsv,.txt", onchange: loadFile });
  async function loadFile() {
    const input = fileInput.closest(".form").querySelector("textarea");
    input.value = await fileInput.files[0].text();
    fileInput.value = "";
    input.dispatchEvent(new Event("input", { bubbles: true }));
  }
  function parseNumbers(text) {
    const separator = /\s/.test(text.trim()) ? /\s*\n\s*|,? +/ : ","; // in "1,5 2,5" a comma may be a decimal mark
    const values = text
      .trim()
      .split(separator)
      .map((cell) => Number(cell || NaN));
    const isSingleSeries = !text.trim().includes("\n") || !/\S[ ,]+\S/.test(text);
    return isSingleSeries && !/\n\s*\n/.test(text.trim()) && values.every(Number.isFinite) ? values : text;
  }
  return createLiveInput(widget, (text, ...args) => update(parseNumbers(text), ...args), {
    label: "Paste numbers or a table; the example is synthetic",
    controls: [...controls, html("label.button", fileInput, "Open a CSV file")],
    table: true,
  });
}

const renderWarnings = (warnings) => warnings.map((warning) => renderNote(`Note: ${warning}`));

function createForecastWidget(widget) {
  const [stepsSlider, getSteps] = createSlider("Steps", { min: 1, max: 4 * widget.horizon, value: widget.horizon });
  const [levelSlider, getLevel] = createSlider("Interval", { min: 50, max: 99, value: 90 }, (value) => `${value}%`);
  async function update(inputs, showOutput, signal) {
    const parameters = { ...widget.parameters, steps: getSteps(), level: getLevel() / 100 };
    const { result, warnings } = await predictWithWarnings(widget.name, inputs, parameters, signal);
    const { history_times, times, columns } = result;
    const renderColumn = (column) => [renderCaption(column.name), renderForecast([...history_times, ...times], column)];
    showOutput(columns.slice(0, MAX_PLOTS).map(renderColumn), renderWarnings(warnings));
  }
  return createNumericInput(widget, update, [stepsSlider, levelSlider]);
}

function createSequenceWidget(widget) {
  return createNumericInput(widget, async (inputs, showOutput, signal) => {
    const { result, warnings } = await predictWithWarnings(widget.name, inputs, {}, signal);
    const renderTarget = ([name, value]) => [renderCaption(name), html("p.prose", value.toPrecision(5))];
    const output = Array.isArray(result)
      ? renderScoreBars(result.slice(0, 10))
      : Object.entries(result).map(renderTarget);
    showOutput(output, renderWarnings(warnings));
  });
}
