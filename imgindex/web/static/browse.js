// The browse view: a dendrogram from coarse to fine, or the tree of directories.

import { fetchJson } from "./api.js";
import { renderEmptyIndex, renderImageTiles, renderMessage, renderPager, renderSegmentedControl } from "./components.js";
import { makeElement } from "./dom.js";
import { formatCount } from "./format.js";
import { renderThumbnail } from "./thumbnails.js";
import { makeViewUrl, modifyViewUrl, parsePageNumber } from "./urls.js";

const ITEMS_PER_PAGE = 56;
// Each is [the URL's `by`, label, description].
const BROWSE_MODES = [
  [undefined, "Appearance", "Clusters of similar color and texture"],
  ["semantic", "Semantic", "Clusters of the same subject"],
  ["directory", "Directories", "Where the files are"],
];

/** Return the view of the cluster or directory in the URL `parameters`. `context` is as `renderRoute` makes it. */
export async function renderBrowseView(parameters, context) {
  if (!context.status.images) return renderEmptyIndex();
  const modes = BROWSE_MODES.filter(([by]) => by !== "semantic" || context.status.measures.some(({ name }) => name === by));
  const [by, , description] = modes.find(([name]) => name === parameters.by) ?? modes[0];
  const page = parsePageNumber(parameters.page);
  const pageQuery = { offset: (page - 1) * ITEMS_PER_PAGE, limit: ITEMS_PER_PAGE };
  return makeElement("div", {},
    makeElement("div.toolbar", {},
      renderSegmentedControl("Browse by",
        modes.map(([name, label, title]) => [label, makeViewUrl("browse", { by: name }), name === by, title])),
      makeElement("span.muted", {}, description)),
    await (by === "directory" ? renderDirectory({ id: parameters.directory, ...pageQuery }, page, context)
      : renderCluster({ node: parameters.node, by, ...pageQuery }, page, context)));
}

/** Return `heading`, and `content` between two pagers for `page` of `itemCount` items. Redirects past the last page. */
function renderPage(heading, page, itemCount, content) {
  const pageCount = Math.ceil(itemCount / ITEMS_PER_PAGE);
  if (page > pageCount) location.replace(modifyViewUrl({ page: pageCount }));
  return [makeElement("div.toolbar", {}, heading, renderPager(page, pageCount)), content, renderPager(page, pageCount)];
}

/** Return breadcrumbs of `links`, each [href, ...content], of which the last is the current one. */
const renderBreadcrumbs = (links) =>
  makeElement("nav.breadcrumbs", { "aria-label": "Breadcrumbs" }, links.map(([href, ...content], depth) =>
    makeElement("a", { href, "aria-current": depth === links.length - 1 && "page" }, content)));

/** Return the node that the API `query` selects, at `requestedPage`. `signal`, `status`, `updateUrl`: the context. */
async function renderCluster(query, requestedPage, { signal, status, updateUrl }) {
  const { node, moved, ancestors, children, images } = await fetchJson("api/branch", query, { signal });
  if (!node) return renderEmptyIndex();
  const { by } = query;
  const page = moved ? 1 : requestedPage;
  updateUrl({ node: ancestors.length && node.id, page: page > 1 && page });
  const rootSize = (ancestors[0] ?? node).size;
  const rootLabel = `All ${formatCount(rootSize, rootSize < status.images ? "distinct image" : "image")}`;
  /** Return a tile of `representative` and `samples`. It links to node `id`, or to a search if `size` is 1. */
  const renderNodeTile = ({ id, size, representative, samples }) =>
    makeElement("a.tile", {
      href: size > 1 ? makeViewUrl("browse", { by, node: id }) : makeViewUrl("search", { by, image: representative.id }),
      title: representative.label,
    },
    makeElement("span.mosaic", {}, renderThumbnail(representative, 480), samples.length > 0 &&
      makeElement("span.samples", {}, samples.map((image) => renderThumbnail(image)))),
    makeElement("span.size", {}, formatCount(size, "image")));
  return [
    renderBreadcrumbs([...ancestors, node].map(({ id, size, representative }, depth) => depth
      ? [makeViewUrl("browse", { by, node: id }), renderThumbnail(representative), formatCount(size, "image")]
      : [makeViewUrl("browse", { by }), rootLabel])),
    moved && makeElement("p.notice", { role: "status" },
      "The index has changed. This is the closest cluster to the one you chose."),
    page === 1 && children.some((child) => child.size > 1) &&
      makeElement("div.grid.groups", {}, children.map(renderNodeTile)),
    renderPage(makeElement("h2", {}, ancestors.length ? "Every image in this cluster" : "Every image"), page, node.size,
      makeElement("div.grid.images", {}, renderImageTiles(images, { searchParameters: { by } }))),
  ];
}

/** Return the directory that the API `query` selects, at `page`. `signal` and `updateUrl` are the context's. */
async function renderDirectory(query, page, { signal, updateUrl }) {
  const directory = await fetchJson("api/directory", query, { signal });
  const { ancestors, subdirectories, images, item_count: itemCount } = directory;
  /** Return the URL of the directory `id`. */
  const makeUrl = (id) => makeViewUrl("browse", { by: "directory", directory: id });
  /** Return the part of the path `label` below that of `parent`, without the final separator. */
  const formatName = (label, parent) => label.slice(parent?.label.length, -1) || label || "All keys";
  if (!itemCount) {
    return renderMessage("No images in this directory", "It may have been removed or renamed.",
      makeElement("a.button", { href: makeUrl() }, "Start again"));
  }
  updateUrl({ directory: ancestors.length && directory.id });
  return [
    renderBreadcrumbs([...ancestors, directory].map(({ id, label }, depth) =>
      [makeUrl(depth && id), makeElement("bdi", {}, formatName(label, ancestors[depth - 1]))])),
    renderPage(
      directory.label && makeElement("a.button", { href: makeViewUrl("search", { under: directory.label }) }, "Search here"),
      page, itemCount, [
        subdirectories.length > 0 && makeElement("div.grid.groups", {}, subdirectories.map(({ id, label, size, sample }) =>
          makeElement("a.tile", { href: makeUrl(id), title: label },
            makeElement("span.mosaic", {}, renderThumbnail(sample, 480)),
            makeElement("bdi.name", {}, `${formatName(label, directory)}/`.replace(/^\/\/$/, "/")),
            makeElement("span.muted", {}, formatCount(size, "image"))))),
        makeElement("div.grid.images", {}, renderImageTiles(images, { hidesDirectory: true })),
      ]),
  ];
}
