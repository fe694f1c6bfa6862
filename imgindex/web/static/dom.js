// Element construction. Text enters the page only as text nodes and attribute values, never as markup.

/** Set `attributes` ("on..." names add listeners) on `element`, append the truthy `children`, and return it. */
function populateElement(element, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return setChildren(element, ...children);
}

/** Replace the children of `element` with the truthy `children`, which may be nested arrays, and return it. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Return an HTML element with the tag and classes of `selector` (such as "a.tile"), `attributes` and `children`. */
export function makeElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, ...children);
}

/** Return an SVG element with `tag`, `attributes` and `children`. */
export const makeSvgElement = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, ...children);

/** Return a form as `makeElement(selector, attributes, ...children)` does. Submitting calls `onSubmit(formData)`. */
export function makeForm(selector, attributes, onSubmit, ...children) {
  const form = makeElement(selector, attributes, ...children);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit(new FormData(form));
  });
  return form;
}

/** Return the first element that matches `selector`, or null. */
export const findElement = (selector) => document.querySelector(selector);

/** Return whether the key `event` may be a shortcut: it has no modifier, and no form field has the focus. */
export const isShortcut = ({ altKey, ctrlKey, metaKey, target }) =>
  !(altKey || ctrlKey || metaKey || target.closest?.("input, select"));

/** Return `value` limited to the range from `min` to `max`. */
export const clampNumber = (value, min, max) => Math.min(max, Math.max(min, value));

export const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
