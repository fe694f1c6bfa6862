// Query images. Their bytes are copied, and stored in IndexedDB, so that a search survives a reload or a moved file.

import { formatFileSize } from "./format.js";

const MAX_UPLOAD_COUNT = 8;
const MAX_AGE_MILLISECONDS = 24 * 3600 * 1000;

const uploadPromiseById = new Map(); // each resolves to { name, blob }, and caches what the server derives from it

/** Return the result of the request `makeRequest(objectStore)`, once its transaction has committed. */
function runTransaction(makeRequest) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(`imgindex uploads for ${location.pathname}`);
    opening.onupgradeneeded = () => opening.result.createObjectStore("uploads");
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("uploads", "readwrite");
      const request = makeRequest(transaction.objectStore("uploads"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
      opening.result.close();
    };
  }).catch(() => undefined); // storage is disabled or full, so an upload lasts until the next reload
}

/** Delete the stored uploads that are older than `MAX_AGE_MILLISECONDS`, or beyond the newest `MAX_UPLOAD_COUNT`. */
export async function deleteOldUploads() {
  const ids = (await runTransaction((store) => store.getAllKeys())) ?? [];
  const lastDeletedId = Math.max(ids.at(-MAX_UPLOAD_COUNT - 1) ?? 0, Date.now() - MAX_AGE_MILLISECONDS);
  for (const id of [...uploadPromiseById.keys()].slice(0, -MAX_UPLOAD_COUNT)) uploadPromiseById.delete(id);
  await runTransaction((store) => store.delete(IDBKeyRange.upperBound(lastDeletedId)));
}

/** Copy and store `file` if it is at most `await maxBytesPromise` long. Returns its id, which is a timestamp. */
export function addUpload(file, maxBytesPromise) {
  const id = Math.max(Date.now(), ...[...uploadPromiseById.keys()].map((otherId) => otherId + 1));
  const uploadPromise = (async () => {
    const maxBytes = await maxBytesPromise;
    if (file.size > maxBytes) {
      const message = `the file is ${formatFileSize(file.size)}, over the limit of ${formatFileSize(maxBytes)}`;
      throw Object.assign(new Error(message), { status: 413 });
    }
    const bytes = await file.arrayBuffer().catch(() => {
      throw Object.assign(new Error("it is a directory, or a file that cannot be read"), { status: 422 });
    });
    const upload = { name: file.name, blob: new Blob([bytes]) };
    await runTransaction((store) => store.put(upload, id));
    deleteOldUploads();
    return upload;
  })();
  uploadPromise.catch(() => {}); // `loadUpload` reports it
  uploadPromiseById.set(id, uploadPromise);
  return id;
}

/** Return the upload whose id is `idText`. Throws an Error with a `status` if it is unusable or no longer stored. */
export async function loadUpload(idText) {
  const id = Number(idText) || 0;
  if (!uploadPromiseById.has(id)) uploadPromiseById.set(id, runTransaction((store) => store.get(id)));
  const upload = await uploadPromiseById.get(id);
  if (!upload) throw Object.assign(new Error("this browser no longer has the query image"), { status: 422 });
  return upload;
}
