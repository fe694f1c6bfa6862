// The detail view: a modal dialog over the current view, which stays rendered. The URL's `detail` is the image's id.

import { fetchJson, makeImagePath } from "./api.js";
import { renderCopyButton, renderErrorNotice, renderFields, renderKey } from "./components.js";
import { isShortcut, makeElement, setChildren } from "./dom.js";
import { formatFileFields, formatMetadataFields } from "./format.js";
import { renderThumbnail } from "./thumbnails.js";
import { makeViewUrl, modifyViewUrl, parseViewUrl, replaceUrl } from "./urls.js";

const PREVIEW_SIDE = 2048;

const content = makeElement("div.detail-content");
const previousButton = makeElement("button", { "aria-label": "Previous image", onclick: () => stepImage(-1) }, "←");
const nextButton = makeElement("button", { "aria-label": "Next image", onclick: () => stepImage(1) }, "→");
const dialog = makeElement("dialog.detail", { "aria-label": "Image details", onkeydown: handleKey, oncancel: close },
  makeElement("div.actions", {},
    previousButton, nextButton, makeElement("button", { autofocus: true, onclick: close }, "Close")),
  content);
document.body.append(dialog);

let shownImageId, isOwnHistoryEntry, requestController;

/** Return the view's links to detail views, one for each image, in document order. */
const findDetailLinks = () => [...document.querySelectorAll("main a[data-image-id]")];

/** Return the view's link that is `step` after the shown image's, or undefined. */
function findAdjacentLink(step) {
  const links = findDetailLinks();
  const index = links.findIndex((link) => link.dataset.imageId === shownImageId);
  return index < 0 ? undefined : links[index + step];
}

/**
 * Show the image `imageId`, or close the dialog if it is undefined.
 * `hasViewEntry` is whether the previous history entry is the view below it.
 */
export async function showDetail(imageId, hasViewEntry = isOwnHistoryEntry) {
  requestController?.abort();
  if (!imageId) {
    dialog.close();
    const link = findAdjacentLink(0);
    shownImageId = undefined;
    (link?.closest(".image-card")?.querySelector(".tile") ?? link)?.focus();
    return;
  }
  const { signal } = (requestController = new AbortController());
  [shownImageId, isOwnHistoryEntry] = [imageId, hasViewEntry];
  previousButton.ariaDisabled = findAdjacentLink(-1) ? null : "true";
  nextButton.ariaDisabled = findAdjacentLink(1) ? null : "true";
  if (!dialog.open) {
    setChildren(content);
    dialog.showModal();
  }
  const view = await fetchJson(makeImagePath(imageId), {}, { signal }).then(renderImage).catch(renderErrorNotice);
  if (signal.aborted) return;
  setChildren(content, view);
  if (!dialog.contains(document.activeElement)) dialog.querySelector("[autofocus]").focus();
}

/** Handle a click, key or cancel `event`: navigate to the view without the dialog. */
function close(event) {
  event.preventDefault();
  if (!parseViewUrl().parameters.detail) return;
  if (isOwnHistoryEntry) history.back();
  else location.replace(modifyViewUrl({}));
}

/** Show the view's image that is `step` after the current one, if there is one. */
function stepImage(step) {
  const imageId = findAdjacentLink(step)?.dataset.imageId;
  if (!imageId) return;
  replaceUrl(modifyViewUrl({ detail: imageId }));
  showDetail(imageId);
}

/** Handle the dialog's key `event`. */
function handleKey(event) {
  if (!isShortcut(event)) return;
  if (event.key === "Escape") close(event);
  else if (event.key === "ArrowLeft") stepImage(-1);
  else if (event.key === "ArrowRight") stepImage(1);
  else if (event.key === "c") dialog.querySelector(".copy-button")?.click();
}

/** Return the preview of `image`, and a panel with its key, file metadata and metadata. */
function renderImage(image) {
  const { camera, capture_time: captureTime } = image.file_metadata;
  const date = captureTime?.slice(0, 10);
  const filtersByLabel = { Camera: { camera }, Captured: { from: date, to: date } };
  const fileFields = [...formatFileFields(image)].map(([label, value]) => [label,
    filtersByLabel[label] ? makeElement("a", { href: makeViewUrl("search", filtersByLabel[label]) }, value) : value]);
  const metadataFields = formatMetadataFields(image);
  return [
    renderThumbnail(image, PREVIEW_SIDE),
    makeElement("div.image-info", {},
      makeElement("h2", {}, makeElement("bdi", {}, image.name)),
      renderKey(image),
      makeElement("div.actions", {},
        makeElement("a.button.primary", { href: makeViewUrl("search", { image: image.id }) }, "Find similar"),
        renderCopyButton(image),
        makeElement("a.button", { href: makeViewUrl("browse", { by: "directory", directory: image.id }) },
          "Open directory")),
      renderFields(fileFields),
      metadataFields.size > 0 && [makeElement("h3", {}, "Metadata"), renderFields(metadataFields)]),
  ];
}
