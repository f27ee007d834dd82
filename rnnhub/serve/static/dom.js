// DOM builders. Strings become text nodes and are never parsed as HTML, which prevents markup injection.

function initializeElement(element, classes, content) {
  element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return setChildren(element, content);
}

/** html("a.class", {attribute, onevent, "--property"}, ...children). The attributes are optional. */
export function html(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return initializeElement(document.createElement(tag), classes, content);
}

export function svg(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, content);
}

/** Replaces the children. Nested arrays are flattened, and falsy values other than 0 are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

export const renderError = (error) => html("p.problem", { role: "alert" }, error.message);
export const renderNote = (text) => html("p.note", text);
export const renderCaption = (text) => html("h3.caption", text);
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatName = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

const HUES = [275, 165, 55, 350, 235, 125, 20, 310, 200, 90];

/** Returns a function that assigns each name a hue, in order of first use. */
export function createPalette() {
  const hues = new Map();
  return (name) => hues.get(name) ?? hues.set(name, HUES[hues.size % HUES.length]).get(name);
}
