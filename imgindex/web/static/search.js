// The search view: matches for text, an uploaded image or an indexed one, or the images that match filters alone.

import { fetchJson, makeImagePath, sendRequest } from "./api.js";
import {
  openFilePicker, renderBadge, renderCopyButton, renderDetailLink, renderEmptyIndex, renderErrorNotice, renderFields,
  renderImageTiles, renderKey, renderMessage, renderSegmentedControl,
} from "./components.js";
import { renderCropSelector } from "./crop.js";
import { clampNumber, makeElement, makeForm, setChildren } from "./dom.js";
import { makeFilterQuery, renderFilters, selectFilters } from "./filters.js";
import { formatImageSize, formatMetadataFields, formatNumber } from "./format.js";
import { renderSignaturePanel } from "./signature.js";
import { renderThumbnail, showResponse } from "./thumbnails.js";
import { loadUpload } from "./uploads.js";
import { modifyViewUrl } from "./urls.js";

const MATCH_COUNT_STEP = 30;
const MAX_MATCH_COUNT = 990; // the last multiple of the step within the API's limit on `k`
const PREVIEW_SIDE = 1024;
const CROP_SOURCE_SIDE = 2048;

/** Return the view of the query in the URL `parameters`. `context` is as `renderRoute` makes it. */
export async function renderSearchView(parameters, context) {
  const { signal, status: { images: imageCount, measures } } = context;
  if (!imageCount) return renderEmptyIndex();
  const { image: imageId, upload: uploadId, text, crop } = parameters;
  const filterQuery = makeFilterQuery(parameters);
  const controls = [measures.some(({ name }) => name === "semantic") && renderTextForm(parameters), renderFilters(parameters)];
  if (!imageId && !uploadId) {
    const fetchResults = text ? (k) => fetchJson("api/matches", { text, k, ...filterQuery }, { signal })
      : (limit) => fetchJson("api/images", { limit, ...filterQuery }, { signal });
    const hasQuery = text || filterQuery.under || filterQuery.where;
    return makeElement("div", {}, controls,
      await (hasQuery ? renderResults(parameters, fetchResults, context) : renderStartView(context)));
  }

  const { name: by, description } = measures.find(({ name }) => name === parameters.by) ?? measures[0];
  const upload = imageId ? undefined : await loadUpload(uploadId);
  const path = imageId ? `${makeImagePath(imageId)}/matches` : "api/matches";
  const query = { by: text ? undefined : by, crop, text, ...filterQuery };
  const fetchMatches = (k) => imageId && crop ? searchIndexedCrop(imageId, { ...query, k }, signal)
    : fetchJson(path, { ...query, k }, { body: upload?.blob, signal });
  const [{ preview, image, signature }, results] = await Promise.all([
    imageId ? describeIndexedImage(imageId, signal) : describeUpload(upload, signal),
    renderResults(parameters, fetchMatches, context, (match) => selector.showMatch(match?.rectangle)),
  ]);
  const selector = renderCropSelector(preview, image, crop);
  return makeElement("div.search", {},
    makeElement("aside", {},
      makeElement("div", {}, selector.element, makeElement("p.muted.crop-hint", {}, crop
        ? makeElement("a", { href: modifyViewUrl({ crop: null, k: null }) }, "Search with the whole image")
        : "Drag a rectangle to search with a part")),
      renderQueryInfo(image), renderSignaturePanel(signature)),
    makeElement("section", { "aria-label": "Matches" }, controls,
      !text && makeElement("div.toolbar", {},
        renderSegmentedControl("Measure", measures.map(({ name, label, description: title }) =>
          [label, modifyViewUrl({ by: name, k: null }), name === by, title])),
        makeElement("span.muted", {}, description)),
      results));
}

/**
 * Return the matches of the API `query`, which has a `crop`, for the indexed image `imageId`. `signal` aborts.
 * The index stores no pixels to crop, so this uploads a large thumbnail.
 */
async function searchIndexedCrop(imageId, query, signal) {
  const path = makeImagePath(imageId);
  const image = await fetchJson(path, {}, { signal });
  const body = await (await sendRequest(`${path}/thumbnail`, { side: CROP_SOURCE_SIDE, quality: 95 }, { signal })).blob();
  const bitmap = await createImageBitmap(body);
  const scales = [bitmap.width / image.width, bitmap.height / image.height];
  const crop = query.crop.split(",").map((value, index) => Math.round(value * scales[index % 2])).join(",");
  const matches = await fetchJson("api/matches", { ...query, crop, k: query.k + 1 }, { body, signal });
  return matches.filter(({ id }) => id !== imageId).slice(0, query.k).map((match) =>
    ({ ...match, rectangle: match.rectangle?.map((value, index) => value / scales[index % 2]) }));
}

/** Return the text search form, for the URL parameters `text`, `image` and `upload`. */
function renderTextForm({ text, image, upload }) {
  /** Search for the text in `formData`. */
  const submitText = (formData) => (location.hash = modifyViewUrl({ text: formData.get("text").trim(), by: null, k: null }));
  const placeholder = image || upload ? "Add words to this image" : "Describe an image, such as “a red boat at dusk”";
  return makeForm("form.text-search", { role: "search" }, submitText,
    makeElement("input",
      { type: "search", name: "text", value: text, placeholder, "aria-label": "Text", "data-focus-key": "text" }),
    makeElement("button", {}, "Search"));
}

/** Return the `relation` and `distance` of a match, or false for an image that only matches filters. */
const renderMatchCaption = ({ relation, distance }) => relation && makeElement("span.caption", {},
  renderBadge(relation), makeElement("span.muted", { title: "Smaller is closer" }, `distance ${distance.toFixed(2)}`));

/**
 * Return the grid of `await fetchResults(count)` for the URL `parameters`, with a button that appends more.
 * The results stay in `cache` for this history entry, and `updateUrl` records their count.
 * `onHighlight(match)` is called when a tile gains the pointer or the focus, and with no match when it loses it.
 */
async function renderResults(parameters, fetchResults, { cache, updateUrl }, onHighlight = () => {}) {
  const grid = makeElement("div.grid.matches");
  const footer = makeElement("div.pager");
  const moreButton = makeElement("button", { onclick: showMore }, "Show more");
  const searchParameters = { by: parameters.by, ...selectFilters(parameters) };

  /** Fetch `count` results, and cache the new ones after the old: an approximate search may reorder them. */
  async function loadResults(count) {
    const results = await fetchResults(count);
    const shownIds = new Set(cache.results?.map(({ id }) => id));
    cache.results = [...(cache.results ?? []), ...results.filter(({ id }) => !shownIds.has(id))];
    Object.assign(cache, { count, hasMore: results.length === count });
  }

  /** Append the cached results that are not in the grid yet, and return their cards. */
  function appendResults() {
    const startIndex = grid.children.length;
    const cards = renderImageTiles(cache.results, { startIndex, searchParameters, renderCaption: renderMatchCaption });
    cards.forEach((card, index) => {
      const match = cache.results[startIndex + index];
      for (const type of ["pointerenter", "focusin"]) card.addEventListener(type, () => onHighlight(match));
      for (const type of ["pointerleave", "focusout"]) card.addEventListener(type, () => onHighlight());
    });
    grid.append(...cards);
    setChildren(footer, cache.hasMore && (cache.count < MAX_MATCH_COUNT ? moreButton
      : makeElement("p.muted", {}, `These are the first ${formatNumber(MAX_MATCH_COUNT)}. Add a filter to see others.`)));
    return cards;
  }

  /** Append the next results, and focus the first of them. */
  async function showMore() {
    try {
      await loadResults(Math.min(MAX_MATCH_COUNT, cache.count + MATCH_COUNT_STEP));
      updateUrl({ k: cache.count });
      appendResults()[0]?.querySelector(".tile").focus({ preventScroll: true });
    } catch (error) {
      setChildren(footer, renderErrorNotice(error), moreButton);
    }
  }

  try {
    if (!cache.results) await loadResults(clampNumber(parseInt(parameters.k) || MATCH_COUNT_STEP, 1, MAX_MATCH_COUNT));
  } catch (error) {
    if (error.status === 400 || (error.status === 415 && parameters.text)) return renderErrorNotice(error);
    throw error;
  }
  if (appendResults().length) return [grid, footer];
  if (Object.values(selectFilters(parameters)).some(Boolean)) {
    return renderMessage("No matches", "Nothing was found among the images that pass the filters.");
  }
  return parameters.by === "copy" ? renderMessage("No copies", "The index holds no other version of this image.")
    : renderMessage("No matches", "The index holds no other image.");
}

/** Return { preview, image, signature } for the indexed image `imageId`. `signal` aborts. */
async function describeIndexedImage(imageId, signal) {
  const [image, signature] = await Promise.all(
    ["", "/signature"].map((suffix) => fetchJson(makeImagePath(imageId) + suffix, {}, { signal })));
  return { preview: renderThumbnail(image, PREVIEW_SIDE), image, signature };
}

/** Return { preview, image, signature } for `upload`, in which the responses are cached. `signal` aborts. */
async function describeUpload(upload, signal) {
  const { name, blob } = upload;
  const signature = (upload.signature ??= await fetchJson("api/signature", {}, { body: blob, signal }));
  // The server renders it: browsers cannot decode HEIC or RAW, and a rectangle must use the server's orientation.
  upload.previewResponse ??= sendRequest("api/thumbnail", { side: PREVIEW_SIDE }, { body: blob });
  const img = makeElement("img", { alt: "", draggable: "false" });
  const preview = makeElement("span.thumbnail", {}, img);
  showResponse(img, upload.previewResponse.then((response) => response.clone(), (error) => {
    upload.previewResponse = undefined;
    throw error;
  }));
  const { width, height } = signature;
  return { preview, image: { name, width, height, bytes: blob.size, metadata: {} }, signature };
}

/** Return the name, size and metadata of the query `image` and, if it is indexed, its key. */
const renderQueryInfo = (image) =>
  makeElement("div.image-info", {},
    makeElement("h1", {}, makeElement("bdi", {}, image.name)),
    makeElement("p.muted", {}, formatImageSize(image)),
    image.id && [image.label !== image.name && renderKey(image),
      makeElement("div.actions", {}, renderDetailLink(image, "a.button", "Details"), renderCopyButton(image))],
    renderFields(formatMetadataFields(image)));

/** Return the view without a query: a drop zone and suggested images. `signal` aborts; `status` is the server's. */
async function renderStartView({ signal, status }) {
  const { children, images } = await fetchJson("api/branch", { width: 21, limit: 21 }, { signal });
  return [
    makeElement("section.drop-zone", {},
      makeElement("h1", {}, "Search with an image"),
      makeElement("p.muted", {}, "Drop one anywhere on this page, or paste it. The server does not keep it."),
      makeElement("button", { onclick: openFilePicker }, "Pick an image"),
      !status.measures.some(({ name }) => name === "semantic") &&
        makeElement("p.muted", {}, "To search by text too, run ", makeElement("code", {}, "imgindex embed"))),
    makeElement("h2.section-title", {}, "Or start from one in the index"),
    makeElement("div.grid", {}, renderImageTiles(children.length ? children.map((child) => child.representative) : images)),
  ];
}
