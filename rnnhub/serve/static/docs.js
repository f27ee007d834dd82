// The API page, rendered from the server's OpenAPI schema.

import { fetchJson } from "./api.js";
import { formatName, html, renderCaption, setChildren } from "./dom.js";

export async function showDocs(main) {
  const { info, paths } = await fetchJson("openapi.json");
  document.title = "API · rnnhub";
  main.className = "docs";
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, details]) => renderOperation(method, path, details)),
  );
  const example = `curl ${new URL("models/NAME", location.href)} --json '{"inputs": "Your text here."}'`;
  setChildren(
    main,
    html("h1", "HTTP API"),
    html("p.summary", info.description, " This page shows ", html("a", { href: "openapi.json" }, "openapi.json"), "."),
    html("pre", example),
    operations,
  );
}

function renderOperation(method, path, { description, requestBody, responses }) {
  const bodies = requestBody?.content["application/json"].schema.anyOf;
  const statuses = Object.entries(responses).map(([status, item]) => [html("code", status), item.description]);
  return html(
    "section.panel.card",
    html("h2.endpoint", html("b", method.toUpperCase()), html("code", path)),
    html("p", description),
    bodies && [bodies.map(renderRequestBody), renderCaption("Responses"), renderTable(["status", "meaning"], statuses)],
  );
}

function renderRequestBody({ title, description, properties }) {
  const { parameters, ...others } = properties;
  const parameterSchemas = Object.entries(parameters.properties).map(([name, schema]) => [
    `parameters.${name}`,
    schema,
  ]);
  const rows = [...Object.entries(others), ...parameterSchemas].map(([name, schema]) => [
    html("code", name),
    formatType(schema),
    html("code", JSON.stringify(schema.default ?? undefined)),
    schema.description,
  ]);
  return html(
    "details",
    html("summary", formatName(title)),
    description.split("\n\n").map((paragraph) => html("p", paragraph)),
    renderTable(["key", "type", "default", "meaning"], rows),
  );
}

function formatType(schema) {
  if (schema.anyOf)
    return schema.anyOf
      .filter((item) => item.type !== "null")
      .map(formatType)
      .join(" or ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(", ");
  return [schema.type].flat().join(" or ") + (schema.maximum < 1e6 ? `, up to ${schema.maximum}` : "");
}

function renderTable(header, rows) {
  const renderRow = (tag, cells) =>
    html(
      "tr",
      cells.map((cell) => html(tag, cell)),
    );
  return html(
    "div.scroll",
    html(
      "table",
      renderRow("th", header),
      rows.map((cells) => renderRow("td", cells)),
    ),
  );
}
