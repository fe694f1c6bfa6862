// The changes that a review can make. Each asks first, and the server checks the files again as it makes it.

import { fetchJson, sendRequest } from "./api.js";
import { confirmAction, renderKey, showToast } from "./components.js";
import { makeElement } from "./dom.js";
import { formatCount, formatFileSize, formatSentence } from "./format.js";
import { postMembers, updateGroup, verifyMembers } from "./scan.js";

/** Return a list of the keys of `members`. */
const renderKeyList = (members) => makeElement("ul", {}, members.map((member) => makeElement("li", {}, renderKey(member))));

/** Return `await makeChange()`. If `scan` was current before it, it stays so: the caller applies the change to it. */
async function applyChange(scan, makeChange) {
  const isCurrent = (await fetchJson("api/status")).revision === scan.revision;
  const result = await makeChange();
  if (isCurrent) scan.revision = (await fetchJson("api/status")).revision;
  return result;
}

/** Verify `group` of `scan` again, ask, and move its redundant files to the trash. Returns whether any moved. */
export async function trashRedundantFiles(scan, group, signal) {
  const [primary] = group.members;
  const shownIds = new Set(group.members.filter(({ status }) => status === "redundant").map(({ id }) => id));
  updateGroup(scan, group, await verifyMembers(group.members, primary, signal));
  const files = group.members.filter(({ id, status }) => status === "redundant" && shownIds.has(id));
  if (!files.length) {
    showToast("Nothing was moved: no file is redundant now.");
    return false;
  }
  const totalSize = formatFileSize(files.reduce((sum, { bytes }) => sum + bytes, 0));
  const isConfirmed = await confirmAction(`Move ${formatCount(files.length, "file")} to the trash?`, [
    makeElement("p", {}, `To the trash of the server's computer, ${totalSize} in all:`), renderKeyList(files),
    makeElement("p", {}, "This file is kept:"), renderKeyList([primary]),
  ], "Move to trash");
  if (!isConfirmed) return false;

  const reports = await applyChange(scan, () => postMembers("api/duplicates/trash", files, { keep: primary.id, confirm: true }));
  const movedKeys = new Set(reports.flatMap(({ moved }) => moved.map(({ key }) => key)));
  const reasonByKey = new Map(reports.flatMap(({ skipped }) => skipped.map(({ path, reason }) => [path, reason])));
  updateGroup(scan, group, group.members.filter(({ key }) => !movedKeys.has(key)).map((member) =>
    reasonByKey.has(member.key) ? { ...member, status: "keep", reason: `not moved: ${reasonByKey.get(member.key)}` } : member));
  showToast(`Moved ${formatCount(movedKeys.size, "file")} to the trash.`,
    reasonByKey.size > 0 && ` ${formatCount(reasonByKey.size, "file")} could not be moved.`);
  return movedKeys.size > 0 && !reasonByKey.size;
}

/** Ask, and mark the members of `group` of `scan` distinct. Returns whether it did. `onUndo` follows an undo. */
export async function markDistinct(scan, group, onUndo) {
  const isConfirmed = await confirmAction("Mark these as distinct?", [
    makeElement("p", {}, "No two of them will be offered as duplicates again. No file is changed."),
    renderKeyList(group.members),
  ], "Mark distinct");
  if (!isConfirmed) return false;
  const [{ members }, groupIndex] = [group, scan.groups.indexOf(group)];
  /** Store the marks or, with `undo`, delete them. */
  const postMarks = (undo) =>
    applyChange(scan, () => sendRequest("api/duplicates/distinct", {}, { json: { ids: members.map(({ id }) => id), undo } }));
  await postMarks(false);
  updateGroup(scan, group, []);

  /** Delete the marks, and restore the group. */
  async function undoMarks() {
    showToast();
    try {
      await postMarks(true);
    } catch (error) {
      return showToast(formatSentence(error.message));
    }
    scan.groups.splice(groupIndex, 0, Object.assign(group, { members }));
    onUndo();
  }
  showToast("Marked distinct.", makeElement("button.undo", { onclick: undoMarks }, "Undo"));
  return true;
}
