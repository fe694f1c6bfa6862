// The signature panel: an image's mixture as ellipses, and its pyramid.

import { makeElement, makeSvgElement } from "./dom.js";
import { formatCount } from "./format.js";

/** Return a collapsible panel of a signature's `mixture` and `pyramid`, in the aspect ratio `width` / `height`. */
export function renderSignaturePanel({ width, height, mixture, pyramid }) {
  const ellipses = mixture.map(({ x, y, major, minor, angle, color, weight }) =>
    makeSvgElement("ellipse", { rx: major, ry: minor, fill: color, transform: `translate(${x} ${y}) rotate(${angle})` },
      makeSvgElement("title", {}, `${Math.round(100 * weight)}% of the image`)));
  const label = `${formatCount(mixture.length, "Gaussian")} over color and position`;
  const panel = makeElement("details.signature", { open: matchMedia("(min-width: 761px)").matches },
    makeElement("summary", {}, "Mixture and pyramid"),
    makeSvgElement("svg",
      { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": label }, ellipses),
    makeElement("p.muted", {}, label),
    makeElement("div.pyramid", {}, pyramid.map((src, level) =>
      makeElement("figure", {},
        makeElement("img", { src, alt: "" }), makeElement("figcaption.muted", {}, `${2 ** level}×${2 ** level}`)))));
  panel.style.setProperty("--aspect-ratio", Math.min(4, Math.max(0.6, width / height)));
  return panel;
}
