// The query's preview, on which a rectangle is selected by pointer or keyboard. The URL's `crop` holds it.

import { DIRECTION_BY_KEY, clampNumber, isShortcut, makeElement } from "./dom.js";
import { modifyViewUrl } from "./urls.js";

const MIN_DRAG_PIXELS = 8; // on screen; a shorter drag is a click
const KEY_STEP_FRACTION = 0.05;

/** Position `element` at `rectangle`, [left, top, right, bottom] as fractions of its parent, or hide it for none. */
function positionRectangle(element, rectangle) {
  element.hidden = !rectangle;
  if (!rectangle) return;
  const [left, top, right, bottom] = rectangle;
  element.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
}

/**
 * Return the `element` that shows `preview`, an image of `width` by `height` pixels, with the selection `crop`
 * ("left,top,right,bottom" or undefined), and `showMatch(rectangle)`, which outlines a rectangle in pixels or none.
 */
export function renderCropSelector(preview, { width, height }, crop) {
  /** Return the pixel `rectangle` as fractions of the image. */
  const convertToFractions = (rectangle) => rectangle?.map((value, index) => value / (index % 2 ? height : width));
  const [selectionBox, matchBox] = [makeElement("span.selection"), makeElement("span.matched-region", { hidden: true })];
  const initialSelection = convertToFractions(crop?.split(",").map(Number));
  let selection, dragStart;

  /** Select `rectangle`, in fractions, without searching. */
  const setSelection = (rectangle) => positionRectangle(selectionBox, (selection = rectangle));

  /** Search with the selection, rounded outward to pixels. */
  function submitSelection() {
    const pixels = selection?.map((fraction, index) =>
      (index < 2 ? Math.floor : Math.ceil)(Number((fraction * (index % 2 ? height : width)).toFixed(3))));
    location.hash = modifyViewUrl({ crop: pixels?.join(","), k: null });
  }

  /** Return the position of the pointer event with `clientX` and `clientY`, as fractions of the image. */
  function getPosition({ clientX, clientY }) {
    const bounds = element.getBoundingClientRect();
    return [(clientX - bounds.left) / bounds.width, (clientY - bounds.top) / bounds.height]
      .map((fraction) => clampNumber(fraction, 0, 1));
  }

  /** Handle the key `event`: arrows move the selection or, with Shift, resize it. Enter searches, Escape clears. */
  function handleKey(event) {
    const direction = DIRECTION_BY_KEY[event.key];
    if (!isShortcut(event) || !(direction || ["Enter", "Escape"].includes(event.key))) return;
    event.preventDefault();
    if (event.key === "Escape") setSelection(undefined);
    if (!direction) return submitSelection();
    if (!selection) return setSelection([0.25, 0.25, 0.75, 0.75]);
    const [[left, right], [top, bottom]] = direction.map((sign, axis) => {
      const [start, stop, step] = [selection[axis], selection[axis + 2], sign * KEY_STEP_FRACTION];
      if (event.shiftKey) return [start, clampNumber(stop + step, start + KEY_STEP_FRACTION, 1)];
      const offset = clampNumber(step, -start, 1 - stop);
      return [start + offset, stop + offset];
    });
    setSelection([left, top, right, bottom]);
  }

  const element = makeElement("div.crop-selector", {
    tabindex: 0, role: "application", "data-focus-key": "crop", onkeydown: handleKey,
    "aria-label": "Query image. Arrow keys move a rectangle, Shift and arrows resize it, Enter searches, Escape clears.",
    onpointerdown(event) {
      if (event.button) return;
      element.setPointerCapture(event.pointerId);
      dragStart = getPosition(event);
    },
    onpointermove(event) {
      if (!dragStart) return;
      const position = getPosition(event);
      setSelection([Math.min, Math.max].flatMap((select) => position.map((value, axis) => select(value, dragStart[axis]))));
    },
    onlostpointercapture() {
      dragStart = undefined;
      const isLargeEnough = Math.min(selectionBox.offsetWidth, selectionBox.offsetHeight) >= MIN_DRAG_PIXELS;
      if (isLargeEnough && selection !== initialSelection) submitSelection();
      else setSelection(initialSelection);
    },
  }, preview, selectionBox, matchBox);
  element.style.setProperty("--aspect-ratio", width / height);
  setSelection(initialSelection);
  return { element, showMatch: (rectangle) => positionRectangle(matchBox, convertToFractions(rectangle)) };
}
