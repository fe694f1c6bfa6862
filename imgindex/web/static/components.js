// Components that several views share.

import { findElement, makeElement, makeForm, setChildren } from "./dom.js";
import { abbreviateDirectories, formatNumber, formatSentence } from "./format.js";
import { renderThumbnail } from "./thumbnails.js";
import { makeViewUrl, modifyViewUrl } from "./urls.js";

const TOAST_MILLISECONDS = 10_000;
let toastTimer;

/** Return a centered message with `title`, `text` and any `controls`. */
export const renderMessage = (title, text, ...controls) =>
  makeElement("section.message", {}, makeElement("h2", {}, title), makeElement("p", {}, text), ...controls);

/** Return the message for an index without images. */
export const renderEmptyIndex = () =>
  renderMessage("The index is empty",
    ["Run ", makeElement("code", {}, "imgindex add DIRECTORY"), " and its images will appear here."]);

/** Return a notice of `error`. */
export const renderErrorNotice = (error) =>
  makeElement("p.notice.error", { role: "alert" }, formatSentence(error.message));

/** Show `content` at the bottom of the window for `TOAST_MILLISECONDS`. Without any, hide the current toast. */
export function showToast(...content) {
  clearTimeout(toastTimer);
  setChildren(findElement("#toast"), content);
  if (content.length) toastTimer = setTimeout(showToast, TOAST_MILLISECONDS);
}

/** Open a modal dialog with `title`, `content` and a button `actionLabel`. Resolves to whether that was pressed. */
export function confirmAction(title, content, actionLabel) {
  const dialog = makeElement("dialog.confirmation", { "aria-label": title },
    makeElement("h2", {}, title), content,
    makeElement("div.actions", {},
      makeElement("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      makeElement("button.primary", { onclick: () => dialog.close("confirmed") }, actionLabel)));
  document.body.append(dialog);
  dialog.showModal();
  addEventListener("hashchange", () => dialog.close(), { once: true });
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    dialog.remove();
    resolve(dialog.returnValue === "confirmed");
  }));
}

/** Return a group of links with the accessible `name`. Each of `options` is [label, href, isSelected, tooltip]. */
export const renderSegmentedControl = (name, options) =>
  makeElement("nav.segmented-control", { "aria-label": name }, options.map(([label, href, isSelected, title]) =>
    makeElement("a", { href, title, "aria-current": isSelected && "true", "data-focus-key": label }, label)));

/** Return a link with `label` to `href`, styled as a button. It is disabled if `href` is falsy. */
export const renderLinkButton = (label, href) =>
  makeElement("a.button", href ? { href, "data-focus-key": label } : { "aria-disabled": true }, label);

/** Return links around `page` (1-based) of `pageCount` and a field that jumps to any page, or false for one page. */
export function renderPager(page, pageCount) {
  /** Return the URL of `targetPage` of the current view, or false if it is out of range. */
  const makePageUrl = (targetPage) =>
    targetPage >= 1 && targetPage <= pageCount && modifyViewUrl({ page: targetPage > 1 && targetPage });
  return pageCount > 1 && makeElement("nav.pager", { "aria-label": "Pages" },
    renderLinkButton("Previous", makePageUrl(page - 1)),
    makeForm("form", {}, (fields) => (location.hash = makePageUrl(Number(fields.get("page")))),
      makeElement("input", { type: "number", name: "page", min: 1, max: pageCount, value: page, required: true,
        "aria-label": "Page", "data-focus-key": "page" }),
      makeElement("span.muted", {}, `of ${formatNumber(pageCount)}`)),
    renderLinkButton("Next", makePageUrl(page + 1)));
}

/** Return a badge for `text`, a relation or status that is also its CSS class. */
export const renderBadge = (text) => makeElement(`span.badge.${text}`, {}, text);

/** Return the full key of `image`, with its whitespace intact. */
export const renderKey = (image) => makeElement("p.key", {}, image.label);

/** Return a link with `selector` and `content` that opens the detail view of `image` over the current view. */
export function renderDetailLink(image, selector = "a.detail-link", content = "i") {
  /** Set the link's URL from the current one, which a view may have replaced since it rendered. */
  const updateUrl = () => (link.href = modifyViewUrl({ detail: image.id }));
  const link = makeElement(selector, { "aria-label": `Details of ${image.name}`, title: "Details (i)",
    "data-image-id": image.id, "data-focus-key": `detail ${image.id}`, onclick: updateUrl }, content);
  updateUrl();
  return link;
}

/**
 * Return a tile for each of `images` from `startIndex`, with its name, `renderCaption(image)` and, unless
 * `hidesDirectory`, its directory. Each links to a search for that image with the URL `searchParameters`, and to its detail view.
 */
export function renderImageTiles(images, { startIndex = 0, searchParameters, renderCaption, hidesDirectory } = {}) {
  const directories = abbreviateDirectories(images).slice(startIndex);
  return images.slice(startIndex).map((image, index) =>
    makeElement("div.image-card", {},
      makeElement("a.tile",
        { href: makeViewUrl("search", { image: image.id, ...searchParameters }), title: image.label },
        renderThumbnail(image), makeElement("bdi.name", {}, image.name), renderCaption?.(image),
        !hidesDirectory && directories[index] && makeElement("bdi.directory", {}, directories[index])),
      renderDetailLink(image)));
}

/** Return a description list of `fields`, an iterable of [label, content]. */
export const renderFields = (fields) =>
  makeElement("dl", {}, [...fields].map(([label, content]) =>
    [makeElement("dt.muted", {}, label), makeElement("dd", {}, content)]));

/** Return a button that copies the exact `key` of an image to the clipboard. */
export function renderCopyButton({ key }) {
  /** Copy `key` through a copy event, since `navigator.clipboard` is absent on a plain HTTP origin. */
  function copyKey() {
    const controller = new AbortController();
    addEventListener("copy", (event) => {
      event.preventDefault();
      event.clipboardData.setData("text/plain", key);
    }, { signal: controller.signal });
    button.textContent = document.execCommand("copy") ? "Copied" : "Could not copy";
    controller.abort();
  }
  const button = makeElement("button.copy-button",
    { "aria-live": "polite", onclick: copyKey, onblur: () => (button.textContent = "Copy path") }, "Copy path");
  return button;
}

/** Open the browser's file selection dialog. */
export const openFilePicker = () => findElement("#file").click();
