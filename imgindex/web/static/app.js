// Routing, the server's status, and file input.

import { fetchJson, storeValidToken } from "./api.js";
import { renderBrowseView } from "./browse.js";
import { openFilePicker, renderMessage, showToast } from "./components.js";
import { showDetail } from "./detail.js";
import { findElement, makeElement, makeForm } from "./dom.js";
import { renderDuplicatesView } from "./duplicates.js";
import { formatCount, formatSentence } from "./format.js";
import { handleShortcut } from "./keyboard.js";
import { discardScan } from "./scan.js";
import { renderSearchView } from "./search.js";
import { unobserveDetachedThumbnails } from "./thumbnails.js";
import { addUpload, deleteOldUploads } from "./uploads.js";
import { makeViewUrl, modifyViewUrl, parseViewUrl, replaceUrl } from "./urls.js";

const RENDERER_BY_VIEW = new Map(
  Object.entries({ search: renderSearchView, browse: renderBrowseView, duplicates: renderDuplicatesView }));
const POLL_MILLISECONDS = 3000;
const MAX_REMEMBERED_ENTRIES = 50;

const main = findElement("main");
const dropOverlay = findElement("#drop-overlay");
const stateByEntryId = new Map(); // each history entry's scroll offset, focused control and cached results
let renderController, entryId, renderedUrl, renderedStatus, pendingToken;

/** Return what identifies the control `element` across renders, or undefined. */
const getFocusKey = (element) => element.dataset?.focusKey ?? element.getAttribute("href") ?? undefined;

/** Handle a change of the URL's fragment. If only `detail` has changed, the view stays as it is. */
function handleNavigation() {
  if (modifyViewUrl({}) !== renderedUrl || main.ariaBusy === "true") return renderRoute();
  const isNewEntry = !history.state;
  if (isNewEntry) history.replaceState(entryId, "");
  showDetail(parseViewUrl().parameters.detail, isNewEntry || undefined);
}

/** Render the view that the URL's fragment names, aborting any render in progress. */
async function renderRoute() {
  if (location.hash.startsWith("#token=")) {
    pendingToken = new URLSearchParams(location.hash.slice(1)).get("token");
    history.replaceState(null, "", "#search");
  }
  const { viewName: requestedView, parameters } = parseViewUrl();
  const viewName = RENDERER_BY_VIEW.has(requestedView) ? requestedView : "search";
  updateTabs(viewName);

  renderController?.abort();
  const { signal } = (renderController = new AbortController());
  const focusKey = document.activeElement.dataset?.focusKey;
  const entryState = switchHistoryEntry();
  main.ariaBusy = "true";
  showDetail(undefined);
  let view;
  try {
    if (pendingToken != null && !(await storeValidToken(pendingToken))) {
      showToast("The token in that address is wrong or out of date, and was not stored.");
    }
    pendingToken = undefined;
    const status = (renderedStatus = await fetchStatus(signal));
    if (entryState.revision !== status.revision) Object.assign(entryState, { revision: status.revision, cache: {} });
    /** Replace the URL with one that has the parameters in `overrides`, and keep the view as it is. */
    const updateUrl = (overrides) => {
      if (signal.aborted) return;
      replaceUrl(modifyViewUrl({ ...overrides, detail: parseViewUrl().parameters.detail }));
      renderedUrl = modifyViewUrl({});
    };
    view = await RENDERER_BY_VIEW.get(viewName)(
      parameters, { signal, status, cache: entryState.cache, updateUrl, renderRoute, refreshView });
  } catch (error) {
    view = renderError(error, viewName);
  }
  if (signal.aborted) return;
  main.replaceChildren(view);
  main.ariaBusy = "false";
  renderedUrl = modifyViewUrl({});
  findElement("#refresh").hidden = true;
  unobserveDetachedThumbnails();
  const controls = [...main.querySelectorAll("a[href], [data-focus-key]")];
  const targetKey = entryState.focusKey ?? focusKey;
  const target = targetKey && controls.find((control) => getFocusKey(control) === targetKey);
  (target || main.querySelector("[autofocus]") || main).focus({ preventScroll: true });
  scrollTo(0, entryState.scrollOffset ?? 0);
  if (parameters.detail) showDetail(parameters.detail, false);
}

/** Save the scroll offset and focus of the history entry being left, and return the state of the current one. */
function switchHistoryEntry() {
  if (main.ariaBusy === "false") {
    const { activeElement } = document;
    const focusKey = main.contains(activeElement) ? getFocusKey(activeElement) : undefined;
    Object.assign(stateByEntryId.get(entryId), { scrollOffset: scrollY, focusKey });
  }
  if (!history.state) history.replaceState(Math.random(), "");
  entryId = history.state;
  const state = stateByEntryId.get(entryId) ?? {};
  stateByEntryId.delete(entryId);
  stateByEntryId.set(entryId, state);
  if (stateByEntryId.size > MAX_REMEMBERED_ENTRIES) stateByEntryId.delete(stateByEntryId.keys().next().value);
  return state;
}

/** Mark the tab of `viewName` as current, linked to its start. The tab being left links to where it was. */
function updateTabs(viewName) {
  for (const tab of document.querySelectorAll("header nav a")) {
    const isCurrent = tab.dataset.view === viewName;
    if (isCurrent) [tab.href, document.title] = [`#${viewName}`, `${tab.textContent} · imgindex`];
    else if (renderedUrl?.startsWith(`#${tab.dataset.view}`)) tab.href = renderedUrl;
    tab.ariaCurrent = isCurrent ? "page" : null;
  }
}

/** Discard the duplicate scan, and render the current view again. */
function refreshView() {
  discardScan();
  renderRoute();
}

/** Return the server's status, and update the header's image count. `signal` aborts the request. */
async function fetchStatus(signal) {
  const status = await fetchJson("api/status", {}, { signal });
  findElement("#count").textContent = formatCount(status.images, "image");
  return status;
}

/** Return a form that asks for the token, and stores it only if the server accepts it. */
function renderTokenForm() {
  const input = makeElement("input", { type: "password", "aria-label": "Token", required: true, autofocus: true });
  const alert = makeElement("p.error-text", { role: "alert" });
  /** Render the view if the token is valid, or else say why not. */
  async function submitToken() {
    try {
      if (await storeValidToken(input.value)) return renderRoute();
      alert.textContent = "That token is wrong.";
    } catch (error) {
      alert.textContent = formatSentence(error.message);
    }
    input.select();
  }
  return renderMessage("This index needs a token", "Open the address that the server printed, or enter its token.",
    makeForm("form", {}, submitToken, input, makeElement("button.primary", {}, "Open")), alert);
}

/** Return the message for `error`, thrown while rendering `viewName`, with a control to recover from it. */
function renderError(error, viewName) {
  if (error.status === 401) return renderTokenForm();
  const restartLink = makeElement("a.button", { href: `#${viewName}` }, "Start again");
  if (error.status === 404) return renderMessage("Not in the index", "It may have been removed or renamed.", restartLink);
  const text = formatSentence(error.message);
  if (error.status === 400) return renderMessage("Invalid request", text, restartLink);
  return [413, 415, 422].includes(error.status)
    ? renderMessage("Cannot use that file", text, makeElement("button", { onclick: openFilePicker }, "Pick another"))
    : renderMessage("Something went wrong", text, makeElement("button", { onclick: renderRoute }, "Try again"));
}

/** Poll for commits. After one, show the refresh button; only an empty index's view refreshes automatically. */
async function pollStatus() {
  const previousStatus = renderedStatus;
  const status = previousStatus && !document.hidden && (await fetchStatus().catch(() => null));
  if (status && previousStatus === renderedStatus && status.revision !== renderedStatus.revision) {
    if (renderedStatus.images) findElement("#refresh").hidden = false;
    else refreshView();
  }
  setTimeout(pollStatus, POLL_MILLISECONDS);
}

/** Search with the first of `files`, if there is one, keeping the current search's filters. */
function searchByFirstFile(files) {
  if (!files.length) return;
  const maxBytesPromise = renderedStatus?.max_upload_bytes ??
    fetchStatus().then((status) => status.max_upload_bytes, () => Infinity);
  const upload = addUpload(files[0], maxBytesPromise);
  location.hash = parseViewUrl().viewName === "search"
    ? modifyViewUrl({ upload, image: null, text: null, crop: null, by: null, k: null })
    : makeViewUrl("search", { upload });
}

findElement("#pick").addEventListener("click", openFilePicker);
findElement("#refresh").addEventListener("click", refreshView);
findElement("#file").addEventListener("change", ({ target }) => {
  searchByFirstFile(target.files);
  target.value = ""; // so that selecting the same file again fires a change event
});
addEventListener("paste", (event) => searchByFirstFile(event.clipboardData.files));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  dropOverlay.hidden = false;
});
dropOverlay.addEventListener("dragleave", () => (dropOverlay.hidden = true));
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  dropOverlay.hidden = true;
  searchByFirstFile(event.dataTransfer.files);
});
addEventListener("keydown", handleShortcut);
addEventListener("hashchange", handleNavigation);

history.scrollRestoration = "manual";
deleteOldUploads();
renderRoute();
setTimeout(pollStatus, POLL_MILLISECONDS);
