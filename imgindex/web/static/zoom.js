// One zoom and position for several panes, through the CSS variables that they inherit from a container.

import { clampNumber } from "./dom.js";

const MAX_SCALE = 32;
const WHEEL_PIXELS_PER_DOUBLING = 300;

/**
 * Make every `.pane` in `container` zoom and pan together, by wheel, drag, pinch and double click.
 * `onChange(scale)` is called after each change. Returns `zoomBy(factor)` and `panBy(offsetX, offsetY)`.
 */
export function synchronizeZoom(container, onChange) {
  let [scale, translation] = [1, [0, 0]]; // the translation is in fractions of a pane
  const pointerById = new Map();

  /** Move the images by `offsets`, in fractions of a pane, keeping each pane covered. */
  function panBy(...offsets) {
    translation = translation.map((value, axis) => clampNumber(value + offsets[axis], 1 - scale, 0));
    const [x, y] = translation;
    container.style.setProperty("--zoom-transform", `translate(${100 * x}%, ${100 * y}%) scale(${scale})`);
    onChange(scale);
  }

  /** Multiply the scale by `factor`, around `origin`, which is in fractions of a pane. */
  function zoomBy(factor, origin = [0.5, 0.5]) {
    const previousScale = scale;
    scale = clampNumber(scale * factor, 1, MAX_SCALE);
    panBy(...origin.map((value, axis) => (value - translation[axis]) * (1 - scale / previousScale)));
  }

  /** Listen for events of `type` in panes with `handleEvent(event, position)`. `position` is in fractions of it. */
  const addPaneListener = (type, handleEvent) => container.addEventListener(type, (event) => {
    const bounds = event.target.closest(".pane")?.getBoundingClientRect();
    if (bounds) handleEvent(event, [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height]);
  }, { passive: false });

  addPaneListener("wheel", (event, position) => {
    if (scale === 1 && event.deltaY >= 0) return; // scrolls the page
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / WHEEL_PIXELS_PER_DOUBLING), position);
  });
  addPaneListener("dblclick", (_, position) => zoomBy(scale > 1 ? 0 : 4, position));
  addPaneListener("pointerdown", (event, position) => {
    event.target.closest(".pane").setPointerCapture(event.pointerId);
    pointerById.set(event.pointerId, position);
  });
  addPaneListener("pointermove", ({ pointerId }, position) => {
    const previousPosition = pointerById.get(pointerId);
    if (!previousPosition) return;
    pointerById.set(pointerId, position);
    const anchor = [...pointerById.values()].find((other) => other !== position);
    /** Return the distance of the point [`x`, `y`] from the other pointer. */
    const computeDistance = ([x, y]) => Math.hypot(x - anchor[0], y - anchor[1]) || 1e-3;
    if (anchor) zoomBy(computeDistance(position) / computeDistance(previousPosition), anchor);
    else panBy(...position.map((value, axis) => value - previousPosition[axis]));
  });
  container.addEventListener("lostpointercapture", ({ pointerId }) => pointerById.delete(pointerId));
  return { zoomBy, panBy };
}
