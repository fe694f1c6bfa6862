// The state of the duplicate scan, which continues while another view is open.

import { fetchJson, streamJsonLines } from "./api.js";

const MAX_IDS_PER_REQUEST = 1000; // the API's limit

let currentScan;

/** Return the current scan, or undefined. */
export const getScan = () => currentScan;

/** Abort the current scan, if there is one, and discard its results. */
export function discardScan() {
  currentScan?.controller.abort();
  currentScan = undefined;
}

/**
 * Return the current scan if it has the API `query` and has not failed, or else start one on the commit `revision`.
 * `parameters` are the URL's. Streamed events update its `groups`, each { members }, and its other fields.
 */
export function requireScan(query, parameters, revision) {
  const queryText = JSON.stringify(query);
  if (currentScan?.queryText === queryText && !currentScan.error) return currentScan;
  discardScan();
  const controller = new AbortController();
  const scan = { queryText, parameters, revision, controller, groups: [], skippedCount: 0 };
  (async () => {
    for await (const event of streamJsonLines("api/duplicates", query, { signal: controller.signal })) {
      if (event.group) scan.groups.push({ id: event.group[0].id, members: event.group });
      else if (event.left_out) scan.skippedCount++;
      else Object.assign(scan, event);
    }
  })()
    .catch((error) => { if (error.status) scan.error = error.message; })
    .finally(() => { if (!scan.done) scan.error ??= "the connection was lost before the scan finished"; });
  return (currentScan = scan);
}

/** Return the concatenated responses to posting `json` and the ids of `members` to `path`, in batches. */
export async function postMembers(path, members, json, signal) {
  const results = [];
  for (let start = 0; start < members.length; start += MAX_IDS_PER_REQUEST) {
    const ids = members.slice(start, start + MAX_IDS_PER_REQUEST).map(({ id }) => id);
    results.push(await fetchJson(path, {}, { json: { ...json, ids }, signal }));
  }
  return results.flat();
}

/** Return `members` with `primary` first, and each one's status relative to it, from the files. `signal` aborts. */
export async function verifyMembers(members, primary, signal) {
  const verifiedMembers = await postMembers("api/duplicates/verify", members, { keep: primary.id }, signal);
  return [...new Map(verifiedMembers.map((member) => [member.id, member])).values()];
}

/** Set the `members` of `group`, and remove it from `scan` if fewer than two remain. */
export function updateGroup(scan, group, members) {
  group.members = members;
  if (members.length < 2) scan.groups = scan.groups.filter((other) => other !== group);
}

/**
 * Exclude from `groups` of `scan` the members that were removed, deleted or changed since the scan, and verify the
 * rest of each such group again. Returns the number of groups that changed. `signal` aborts.
 */
export async function refreshGroups(scan, groups, signal) {
  const files = await postMembers("api/file-states", groups.flatMap(({ members }) => members), {}, signal);
  const currentThumbnails = new Set(files.filter(({ state }) => state === "unchanged" || state === "no_file")
    .map(({ thumbnail }) => thumbnail)); // which identify a key and its content
  let changedCount = 0;
  for (const group of groups) {
    const members = group.members.filter(({ thumbnail }) => currentThumbnails.has(thumbnail));
    if (members.length === group.members.length) continue;
    updateGroup(scan, group, members.length > 1 ? await verifyMembers(members, members[0], signal) : members);
    changedCount++;
  }
  return changedCount;
}
