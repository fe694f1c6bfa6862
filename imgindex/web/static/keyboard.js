// The shortcuts of every view: moving between tiles, opening details, and picking a file.

import { openFilePicker } from "./components.js";
import { DIRECTION_BY_KEY, findElement, isShortcut } from "./dom.js";

/** Return the tile nearest to `currentTile` in the direction [`stepX`, `stepY`], or undefined. */
function findAdjacentTile(currentTile, [stepX, stepY]) {
  const tiles = [...document.querySelectorAll("main .tile")];
  if (stepX) return tiles[tiles.indexOf(currentTile) + stepX];
  const origin = currentTile.getBoundingClientRect();
  const offsets = tiles.map((tile) => {
    const { top, left } = tile.getBoundingClientRect();
    return { tile, offsetY: (top - origin.top) * stepY, offsetX: Math.abs(left - origin.left) };
  });
  return offsets.filter(({ offsetY }) => offsetY > 1)
    .sort((a, b) => a.offsetY - b.offsetY || a.offsetX - b.offsetX)[0]?.tile;
}

/** Handle the window's key `event`, unless a dialog is open or a control has handled it. */
export function handleShortcut(event) {
  const { key, target } = event;
  if (!isShortcut(event) || event.defaultPrevented || findElement("dialog[open]")) return;
  const nextTile = target.matches(".tile") ? DIRECTION_BY_KEY[key] && findAdjacentTile(target, DIRECTION_BY_KEY[key])
    : key === "ArrowRight" && findElement("main .tile");
  const detailLink = key === "i" && target.closest(".image-card")?.querySelector(".detail-link");
  if (key === "/") openFilePicker();
  else if (detailLink) detailLink.click();
  else if (nextTile) nextTile.focus();
  else return;
  event.preventDefault();
}
