// The review of one group of duplicates: its files side by side, what differs between them, and the actions.

import { renderBadge, renderDetailLink, renderFields, renderKey, renderLinkButton, showToast } from "./components.js";
import { DIRECTION_BY_KEY, clampNumber, findElement, isShortcut, makeElement, setChildren } from "./dom.js";
import { formatCount, formatFileFields, formatMetadataFields, formatNumber, formatSentence } from "./format.js";
import { markDistinct, trashRedundantFiles } from "./review_actions.js";
import { updateGroup, verifyMembers } from "./scan.js";
import { renderThumbnail } from "./thumbnails.js";
import { modifyViewUrl } from "./urls.js";
import { synchronizeZoom } from "./zoom.js";

const [PREVIEW_SIDE, ZOOMED_SIDE] = [1024, 4096];
const PREVIEW_QUALITY = 95; // so that the preview's own compression does not hide the files'
const PAN_STEP_FRACTION = 0.2;
const MEMBER_COUNT_STEP = 12;

/** Return the review of `group` of `scan`. `listUrl` is its page of the list. `context` is `renderRoute`'s. */
export function renderReview(scan, group, listUrl, { signal, status, renderRoute }) {
  const groupIndex = scan.groups.indexOf(group);
  /** Return the URL of the review of the group at `index`, or undefined if there is none. */
  const makeGroupUrl = (index) => scan.groups[index] && modifyViewUrl({ group: scan.groups[index].id });
  const ownUrl = makeGroupUrl(groupIndex);
  const comparison = makeElement("div.comparison");
  const zoomLabel = makeElement("span.muted.zoom-label", {}, "1×");
  let [side, showsDifference, memberCount, isBusy] = [PREVIEW_SIDE, false, MEMBER_COUNT_STEP, false];

  const { zoomBy, panBy } = synchronizeZoom(comparison, (scale) => {
    zoomLabel.textContent = `${Number(scale.toFixed(1))}×`;
    comparison.classList.toggle("zoomed", scale > 1);
    if (scale === 1 || side === ZOOMED_SIDE) return;
    side = ZOOMED_SIDE;
    drawPanes(true);
  });

  /** Draw each pane at `side`. With `keepsPrevious`, the current layer stays visible until the new one loads. */
  function drawPanes(keepsPrevious) {
    comparison.querySelectorAll(".pane").forEach((pane, index) => {
      const images = [group.members[index], showsDifference && index > 0 && group.members[0]].filter(Boolean);
      const layer = makeElement(images.length > 1 ? "div.layer.difference" : "div.layer", {},
        images.map((image) => renderThumbnail(image, side, PREVIEW_QUALITY)));
      setChildren(pane, keepsPrevious && images.length === 1 && pane.lastChild, layer);
    });
  }

  /** Draw the first `memberCount` members. */
  function drawMembers() {
    const members = group.members.slice(0, memberCount);
    const fieldRows = compareFields(members);
    setChildren(comparison,
      members.map((member, index) => renderMember(member, index, fieldRows[index], () => choosePrimary(index))),
      group.members.length > memberCount && makeElement("button", { onclick: showMoreMembers },
        `Show more (${formatNumber(group.members.length - memberCount)} left)`));
    drawPanes(false);
  }

  /** Draw `MEMBER_COUNT_STEP` more members. */
  function showMoreMembers() {
    memberCount += MEMBER_COUNT_STEP;
    drawMembers();
  }

  /** Run `action` unless one is running. Then review the next group if it returned true, or else this one again. */
  async function runAction(action) {
    if (isBusy) return;
    [isBusy, view.ariaBusy] = [true, "true"];
    const isResolved = await action().catch((error) => signal.aborted || showToast(formatSentence(error.message)));
    if (signal.aborted) return;
    const isListed = scan.groups.includes(group);
    if (isResolved || !isListed) location.replace(makeGroupUrl(groupIndex + Number(isListed)) ?? listUrl);
    else renderRoute();
  }

  /** Make the member at `index` the file to keep, and verify the others against it. */
  const choosePrimary = (index) => runAction(async () =>
    updateGroup(scan, group, await verifyMembers(group.members, group.members[index], signal)));

  /** Show or hide each image's pixel difference from the first. */
  function toggleDifference() {
    showsDifference = !showsDifference;
    buttonByKey.x.ariaPressed = String(showsDifference);
    drawPanes(false);
  }

  /** Return a button with `selector`, `label` and `attributes` that calls `onclick`. */
  const renderButton = (selector, label, onclick, attributes) =>
    makeElement(selector, { onclick, "data-focus-key": label, ...attributes }, label);
  const redundantCount = group.members.filter((member) => member.status === "redundant").length;
  const buttonByKey = {
    Escape: renderLinkButton("All groups", listUrl),
    p: renderLinkButton("Previous", makeGroupUrl(groupIndex - 1)),
    n: renderLinkButton("Next", makeGroupUrl(groupIndex + 1)),
    "-": renderButton("button", "−", () => zoomBy(1 / 2), { "aria-label": "Zoom out" }),
    "+": renderButton("button", "+", () => zoomBy(2), { "aria-label": "Zoom in" }),
    x: renderButton("button", "Difference", toggleDifference, { "aria-pressed": "false" }),
    d: renderButton("button", "Mark distinct", () => runAction(() => markDistinct(scan, group, () => location.assign(ownUrl))),
      { disabled: !status.writable }),
    t: renderButton("button.danger", `Trash ${formatCount(redundantCount, "redundant file")}`,
      () => runAction(() => trashRedundantFiles(scan, group, signal)), { disabled: !status.writable || !redundantCount }),
  };

  addEventListener("keydown", (event) => {
    const { key } = event;
    if (!isShortcut(event) || findElement("dialog[open]")) return;
    if (DIRECTION_BY_KEY[key] && comparison.matches(".zoomed")) {
      panBy(...DIRECTION_BY_KEY[key].map((sign) => -sign * PAN_STEP_FRACTION));
    } else if (key === "0") zoomBy(0);
    else if (group.members[key - 1]) choosePrimary(key - 1);
    else if (key === "u") findElement("#toast .undo")?.click();
    else if (buttonByKey[key] || key === "=") (buttonByKey[key] ?? buttonByKey["+"]).click();
    else return;
    event.preventDefault();
  }, { signal });

  const { width, height } = group.members[0];
  comparison.style.setProperty("--aspect-ratio", clampNumber(width / height, 0.6, 2));
  drawMembers();
  const view = makeElement("div.review", {},
    makeElement("div.toolbar", {},
      makeElement("h1", {}, `Group ${formatNumber(groupIndex + 1)} of ${formatNumber(scan.groups.length)}`),
      makeElement("div.actions", {}, buttonByKey.Escape, buttonByKey.p, buttonByKey.n),
      makeElement("div.actions", {}, buttonByKey["-"], zoomLabel, buttonByKey["+"], buttonByKey.x),
      makeElement("div.actions.changes", {}, buttonByKey.d, buttonByKey.t)),
    !status.writable && makeElement("p.notice", {},
      "This server is read-only. To mark or trash files, start it with ", makeElement("code", {}, "imgindex serve --write")),
    comparison,
    makeElement("p.muted.shortcuts.desktop-only", {}, [
      ["1–9", "keep that file"], ["t", "trash"], ["d", "mark distinct"], ["n p", "next, previous"], ["+ − 0", "zoom"],
      ["arrows", "pan"], ["x", "difference"], ["Esc", "all groups"],
    ].map(([keys, action]) => makeElement("span", {}, makeElement("kbd", {}, keys), ` ${action}`))));
  return view;
}

/** Return, for each of `members`, the [label, element] of every field that any has. Differences are marked. */
function compareFields(members) {
  const rows = members.map(() => []);
  for (const formatFields of [formatFileFields, formatMetadataFields]) {
    const fieldMaps = members.map(formatFields);
    for (const label of new Set(fieldMaps.flatMap((fields) => [...fields.keys()]))) {
      fieldMaps.forEach((fields, index) => rows[index].push(
        [label, makeElement(fields.get(label) === fieldMaps[0].get(label) ? "span" : "mark", {}, fields.get(label) ?? "none")]));
    }
  }
  return rows;
}

/** Return the column of `member`, at `index` in its group, with its `fields` and a button that calls `onChoose`. */
const renderMember = (member, index, fields, onChoose) =>
  makeElement("section.member", { "aria-label": member.name },
    makeElement("div.pane"),
    makeElement("h2", {}, `${index + 1}. `, makeElement("bdi", {}, member.name)),
    makeElement("p.caption", {}, renderBadge(member.status), makeElement("span.reason", {}, member.reason)),
    makeElement("div.actions", {},
      index > 0 && makeElement("button", { onclick: onChoose }, "Keep this one"), renderDetailLink(member, "a.button", "Details")),
    renderFields(fields),
    renderKey(member));
