// The URL's fragment, which contains the whole state of a view, so that history and bookmarks work.

/** Return the URL fragment for `viewName` with the truthy `parameters`. */
export function makeViewUrl(viewName, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return query ? `#${viewName}?${query}` : `#${viewName}`;
}

/** Return the `viewName` and the `parameters` object of the current URL. */
export function parseViewUrl() {
  const [, viewName, query] = location.hash.match(/^#?([^?]*)(.*)/);
  return { viewName, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** Return the current URL's fragment, with the parameters in `overrides` replaced, or deleted if falsy. */
export function modifyViewUrl(overrides) {
  const { viewName, parameters } = parseViewUrl();
  return makeViewUrl(viewName || "search", { ...parameters, detail: null, ...overrides });
}

/** Replace the current history entry's fragment with `url`, without rendering. */
export const replaceUrl = (url) => history.replaceState(history.state, "", url);

/** Return `text` as a 1-based page number, or 1 if it is missing or invalid. */
export const parsePageNumber = (text) => Math.min(1e7, Math.max(1, parseInt(text) || 1));
