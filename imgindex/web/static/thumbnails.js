// Thumbnails are fetched as they approach the viewport, because an img element cannot send the token.

import { sendRequest } from "./api.js";
import { makeElement } from "./dom.js";

const MAX_CONCURRENT_THUMBNAILS = 4; // leaves connections free for searches
const pendingThumbnails = [];
const observedThumbnails = new Set();
let activeRequestCount = 0;

const viewportObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    unobserveThumbnail(target);
    if (target.closest("dialog")) pendingThumbnails.unshift(target);
    else pendingThumbnails.push(target);
  }
  loadPendingThumbnails();
}, { rootMargin: "400px" });

/** Stop observing whether `img` approaches the viewport. */
function unobserveThumbnail(img) {
  viewportObserver.unobserve(img);
  observedThumbnails.delete(img);
}

/** Stop observing the thumbnails that are no longer in the document. */
export const unobserveDetachedThumbnails = () =>
  observedThumbnails.forEach((img) => img.isConnected || unobserveThumbnail(img));

/** Start requests for queued thumbnails, up to `MAX_CONCURRENT_THUMBNAILS`. */
function loadPendingThumbnails() {
  while (activeRequestCount < MAX_CONCURRENT_THUMBNAILS && pendingThumbnails.length) {
    const img = pendingThumbnails.shift();
    if (!img.isConnected) continue;
    activeRequestCount++;
    showResponse(img, sendRequest(img.dataset.source))
      .finally(() => { activeRequestCount--; loadPendingThumbnails(); });
  }
}

/** Display the image of `responsePromise` in `img`, and mark its container if the file is offline or on an error. */
export async function showResponse(img, responsePromise) {
  try {
    const response = await responsePromise;
    const url = (img.src = URL.createObjectURL(await response.blob()));
    img.addEventListener("load", () => URL.revokeObjectURL(url), { once: true });
    if (response.headers.get("Thumbnail-Origin") === "offline") {
      const title = "The file is missing, unreadable or changed, so this is drawn from the index";
      img.after(makeElement("span.offline-mark", { title }, "offline"));
    }
  } catch {
    img.parentElement.classList.add("broken");
  }
}

/** Return a lazily loaded thumbnail of `image`, at most `side` pixels wide and high, at the JPEG `quality`. */
export function renderThumbnail(image, side = 320, quality = 85) {
  const source = `${image.thumbnail}&side=${side}&quality=${quality}`;
  const img = makeElement("img", { alt: "", draggable: "false", "data-source": source });
  observedThumbnails.add(img);
  viewportObserver.observe(img);
  return makeElement("span.thumbnail", {}, img);
}
