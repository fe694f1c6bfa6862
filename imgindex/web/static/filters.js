// The filter form. Its values are the URL parameters `from`, `to`, `camera`, `under` and `fields`.

import { parseJson } from "./api.js";
import { makeElement, makeForm } from "./dom.js";
import { modifyViewUrl } from "./urls.js";

const FILTER_NAMES = ["from", "to", "camera", "under", "fields"];
const LABEL_BY_OPERATOR = { $eq: "=", $ne: "≠", $lt: "<", $lte: "≤", $gt: ">", $gte: "≥", $contains: "contains" };
const DATE_ATTRIBUTES = {
  placeholder: "YYYY-MM-DD", pattern: String.raw`\d{4}(-\d\d){0,2}`, title: "A year, month or day: 2008, 2008-07 or 2008-07-01",
};

/** Return the filters among the URL `parameters`. */
export const selectFilters = (parameters) => Object.fromEntries(FILTER_NAMES.map((name) => [name, parameters[name]]));

/** Return the JSON value in `text` or, as on the command line, `text` itself if it is not JSON. */
function parseValue(text) {
  try {
    const value = parseJson(text);
    return typeof value === "number" && !Number.isFinite(value) ? text : value;
  } catch {
    return text;
  }
}

/** Return the [name, operator, text] conditions in the JSON URL parameter `fields`. */
function parseFieldConditions(fields) {
  const conditions = parseValue(fields ?? "[]");
  return Array.isArray(conditions) ? conditions.filter(Array.isArray) : [];
}

/** Return the API's `under` and `where` for the filters in the URL parameters. Each is undefined if it is not used. */
export function makeFilterQuery({ from, to, camera, under, fields }) {
  const conditions = [
    from && ["file.capture_time", "$gte", from],
    to && ["file.capture_time", "$lte", to],
    camera && ["file.camera", "$contains", camera],
    ...parseFieldConditions(fields).map(([name, operator, text]) => [name, operator, parseValue(text)]),
  ].filter(Boolean);
  // An object cannot repeat a name, so each condition nests the rest in an "$or" of one alternative.
  const where = conditions.reduceRight((rest, [name, operator, operand]) =>
    ({ [name]: { [operator]: operand }, ...(rest && { $or: [rest] }) }), undefined);
  return { under, where: JSON.stringify(where) };
}

/** Return the inputs of one metadata condition, with the values `name`, `operator` and `text`. */
const renderCondition = ([name, operator, text] = []) =>
  makeElement("div.condition", {},
    makeElement("input", { name: "name", value: name, "aria-label": "Metadata field", placeholder: "Metadata field" }),
    makeElement("select", { name: "operator", "aria-label": "Operator" },
      Object.entries(LABEL_BY_OPERATOR).map(([value, label]) =>
        makeElement("option", { value, selected: value === operator }, label))),
    makeElement("input", { name: "text", value: text, "aria-label": "Value", placeholder: "Value" }));

/** Navigate to the first page of the current view with the filters in `formData`. */
function applyFilters(formData) {
  const [operators, texts] = [formData.getAll("operator"), formData.getAll("text")];
  const conditions = formData.getAll("name").map((name, index) => [name, operators[index], texts[index]])
    .filter(([name]) => name);
  const fields = conditions.length && JSON.stringify(conditions);
  location.hash = modifyViewUrl({ ...selectFilters(Object.fromEntries(formData)), fields, k: null, page: null });
}

/** Return the collapsible filter form for the URL `parameters`. It is open if any filter is set. */
export function renderFilters(parameters) {
  const conditions = parseFieldConditions(parameters.fields);
  const filterCount = FILTER_NAMES.filter((name) => name !== "fields" && parameters[name]).length + conditions.length;
  /** Return the input with `label` and `attributes` for the parameter `name`. */
  const renderInput = (label, name, attributes) => makeElement("label", {}, makeElement("span.muted", {}, label),
    makeElement("input", { name, value: parameters[name], "data-focus-key": name, ...attributes }));
  return makeElement("details.filters", { open: filterCount > 0 },
    makeElement("summary", {}, filterCount ? `Filters (${filterCount})` : "Filters"),
    makeForm("form", { "aria-label": "Filters", autocomplete: "off", spellcheck: "false" }, applyFilters,
      renderInput("Captured from", "from", DATE_ATTRIBUTES),
      renderInput("Captured until", "to", DATE_ATTRIBUTES),
      renderInput("Camera", "camera", { placeholder: "Part of its name" }),
      renderInput("Directory", "under", { placeholder: "Its full path" }),
      [...conditions, undefined].map((condition) => renderCondition(condition)),
      makeElement("div.actions", {},
        makeElement("button.primary", { "data-focus-key": "Apply" }, "Apply"),
        filterCount > 0 && makeElement("a.button",
          { href: modifyViewUrl({ ...selectFilters({}), k: null, page: null }) }, "Clear"))));
}
