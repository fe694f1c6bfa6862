// The duplicates view: the groups of the current scan, rendered as it streams them, or the review of one group.

import {
  renderBadge, renderEmptyIndex, renderErrorNotice, renderKey, renderMessage, renderPager, renderSegmentedControl,
  showToast,
} from "./components.js";
import { makeElement, setChildren } from "./dom.js";
import { makeFilterQuery, renderFilters, selectFilters } from "./filters.js";
import { formatCount, formatImageSize, formatNumber } from "./format.js";
import { renderReview } from "./review.js";
import { getScan, refreshGroups, requireScan } from "./scan.js";
import { renderThumbnail } from "./thumbnails.js";
import { modifyViewUrl, parsePageNumber } from "./urls.js";

// Each is [the API's `kind`, label, description].
const SCAN_KINDS = [
  ["identical", "Identical", "Files with the same bytes"],
  ["copies", "Copies", "The same image resized, re-encoded or rotated"],
  ["edits", "Edits too", "Also crops, captions and color changes, which may be deliberate work"],
];
const GROUPS_PER_PAGE = 20;
const MAX_LISTED_MEMBERS = 6; // of a group; its review shows all
const REDRAW_MILLISECONDS = 200;

/** Return the view of the scan in `urlParameters`, or of the current one. `context` is as `renderRoute` makes it. */
export async function renderDuplicatesView(urlParameters, context) {
  const { signal, status, updateUrl, renderRoute } = context;
  if (!status.images) return renderEmptyIndex();
  const parameters = Object.keys(urlParameters).length ? urlParameters : getScan()?.parameters ?? {};
  const [kind] = SCAN_KINDS.find(([name]) => name === parameters.kind) ?? SCAN_KINDS[1];
  const scanParameters = { kind, offline: Boolean(parameters.offline), ...selectFilters(parameters) };
  const query = { kind, offline: scanParameters.offline, ...makeFilterQuery(parameters) };
  const scan = requireScan(query, scanParameters, status.revision);
  updateUrl(scanParameters);

  const page = parsePageNumber(parameters.page);
  /** Return the group under review, or undefined. */
  const findGroup = () => scan.groups.find(({ id }) => id === parameters.group);
  while (parameters.group && !findGroup() && !scan.done && !scan.error && !signal.aborted) { // after a reload
    await new Promise((resolve) => setTimeout(resolve, REDRAW_MILLISECONDS));
  }

  /** Check the files of the shown groups, and of those that replace them. Returns whether any had changed. */
  async function refreshShownGroups() {
    let totalCount = 0;
    for (let changedCount = !query.offline; changedCount; totalCount += changedCount) {
      const groups = findGroup() ? [findGroup()] : scan.groups.slice((page - 1) * GROUPS_PER_PAGE, page * GROUPS_PER_PAGE);
      changedCount = await refreshGroups(scan, groups, signal);
    }
    if (totalCount) showToast(`Files in ${formatCount(totalCount, "group")} were deleted or changed since the scan, and are now left out.`);
    return totalCount > 0;
  }
  await refreshShownGroups();
  addEventListener("focus", async () => (await refreshShownGroups().catch(() => false)) && renderRoute(), { signal });

  const group = findGroup();
  if (group) {
    const groupPage = Math.floor(scan.groups.indexOf(group) / GROUPS_PER_PAGE) + 1;
    return renderReview(scan, group, modifyViewUrl({ group: null, page: groupPage > 1 && groupPage }), context);
  }
  const lastPage = scan.done ? Math.max(1, Math.ceil(scan.groups.length / GROUPS_PER_PAGE)) : page;
  updateUrl({ group: null, page: Math.min(page, lastPage) > 1 && Math.min(page, lastPage) });
  return renderGroupList(scan, Math.min(page, lastPage), context);
}

/** Return `page` of the groups of `scan`, redrawn until `signal` aborts. `status`, `refreshView`: the context. */
function renderGroupList(scan, page, { signal, status, refreshView }) {
  const { kind, offline } = scan.parameters;
  const [groupList, summary] = [makeElement("div.duplicate-groups"), makeElement("span.summary")];
  const progressBar = makeElement("progress", { "aria-label": "Scan" });
  const [notices, footer] = [makeElement("div", { role: "status" }), makeElement("div")];
  const updatePager = makeUpdater(footer, (pageCount) => renderPager(page, pageCount));
  /** Return a link with `selector` and `label` to the same scan without reading files. */
  const renderOfflineLink = (selector, label) => makeElement(selector, { href: modifyViewUrl({ offline: true }) }, label);
  const updateSkippedNotice = makeUpdater(notices, (skippedCount) => skippedCount > 0 && makeElement("p.notice", {},
    `Left out: ${formatCount(skippedCount, "file")} missing or changed since indexing. `, renderOfflineLink("a", "Include them")));

  /** Append the page's new groups and update the progress. Repeats until the scan ends or `signal` aborts. */
  function drawScan() {
    const { groups, done, error, skippedCount } = scan;
    const startIndex = (page - 1) * GROUPS_PER_PAGE + groupList.children.length;
    groupList.append(...groups.slice(startIndex, page * GROUPS_PER_PAGE).map(renderGroup));
    summary.textContent = formatCount(groups.length, "group") + (done || error ? "" : " so far");
    if (scan.progress?.total) progressBar.value = scan.progress.done / scan.progress.total;
    progressBar.hidden = Boolean(done || error);
    updatePager(Math.max(page, Math.ceil(groups.length / GROUPS_PER_PAGE)));
    updateSkippedNotice(skippedCount);
    if (error) notices.append(renderErrorNotice(new Error(error)));
    else if (!done) setTimeout(() => signal.aborted || drawScan(), REDRAW_MILLISECONDS);
    else if (!groups.length) {
      setChildren(notices, skippedCount
        ? renderMessage("The files could not be read",
          `${formatCount(skippedCount, "file")} that may have duplicates could not be read, or changed since indexing. ` +
          "If a drive is offline, connect it and scan again.", renderOfflineLink("a.button", "Compare stored data instead"))
        : renderMessage("No duplicates", "No two images match in this way."));
    }
  }
  drawScan();

  return makeElement("div", {},
    renderFilters(scan.parameters),
    makeElement("div.toolbar", {},
      renderSegmentedControl("Kind", SCAN_KINDS.map(([name, label, title]) =>
        [label, modifyViewUrl({ kind: name, page: null }), name === kind, title])),
      makeElement("span.muted", {}, SCAN_KINDS.find(([name]) => name === kind)[2]),
      makeElement("span.scan", {}, progressBar, summary, makeElement("button", { onclick: refreshView }, "Scan again"))),
    scan.revision !== status.revision && makeElement("p.notice", {},
      "The index has changed since this scan. Scan again to include the changes."),
    offline && makeElement("p.notice", {},
      "Files were not checked, so none is known to be redundant, and any may be gone. ",
      makeElement("a", { href: modifyViewUrl({ offline: false }) }, "Check them")),
    notices, groupList, footer);
}

/**
 * Return a function that replaces `container`'s children with `renderContent(value)`. It does so only when the value
 * changes and the focus is elsewhere, so that a control is not replaced while in use.
 */
function makeUpdater(container, renderContent) {
  let renderedValue;
  return (value) => {
    if (value === renderedValue || container.contains(document.activeElement)) return;
    renderedValue = value;
    setChildren(container, renderContent(value));
  };
}

/** Return the card of the group `id`, with its first `members`. They link to its review. */
function renderGroup({ id, members }) {
  const href = modifyViewUrl({ group: id, page: null });
  return makeElement("section.duplicate-group", { "aria-label": `Copies of ${members[0].name}` },
    makeElement("div.grid", {}, members.slice(0, MAX_LISTED_MEMBERS).map((member) =>
      makeElement("div.member", {},
        makeElement("a.tile", { href, "data-focus-key": member.id },
          renderThumbnail(member, 480), makeElement("bdi.name", {}, member.name)),
        makeElement("p.caption", {}, renderBadge(member.status), makeElement("span", {}, formatImageSize(member))),
        makeElement("p.reason", {}, member.reason),
        renderKey(member)))),
    makeElement("a.button", { href }, members.length > MAX_LISTED_MEMBERS ? `Review all ${formatNumber(members.length)}` : "Review"));
}
