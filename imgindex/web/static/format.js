// Formatting of numbers, sizes and metadata for display.

/** Return `value` with thousands separators. */
export const formatNumber = (value) => value.toLocaleString("en");

/** Return `count` and `noun`, pluralized unless `count` is 1. */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Return `text` capitalized, with a final period. */
export const formatSentence = (text) => text[0].toUpperCase() + text.slice(1) + ".";

/** Return `byteCount` in bytes, kB, MB or GB. */
export function formatFileSize(byteCount) {
  const power = Math.min(3, Math.floor(Math.log10(byteCount || 1) / 3));
  return power ? `${(byteCount / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : formatCount(byteCount, "byte");
}

/** Return an image's `width` and `height` in pixels, and its file size if `bytes` is nonzero. */
export const formatImageSize = ({ width, height, bytes }) =>
  `${width} × ${height}${bytes ? ` · ${formatFileSize(bytes)}` : ""}`;

/** Return the labels and display values of the file metadata of `image`, as a Map without the absent fields. */
export function formatFileFields({ width, height, bytes, file_metadata: fields }) {
  return new Map(Object.entries({
    "Dimensions": `${width} × ${height}`,
    "File size": bytes ? formatFileSize(bytes) : null,
    "Format": fields.format?.toUpperCase(),
    "Frames": fields.frame_count > 1 ? formatNumber(fields.frame_count) : null,
    "Captured": fields.capture_time?.replace("T", " "),
    "Camera": fields.camera,
    "Lens": fields.lens,
    "Location": fields.latitude == null ? null : `${fields.latitude.toFixed(5)}, ${fields.longitude?.toFixed(5)}`,
    "Rating": fields.rating?.toString(),
    "Keywords": fields.keywords?.join(", "),
    "Caption": fields.caption,
  }).filter(([, value]) => value));
}

/** Return the names and display values of an image's `metadata`, as a Map. */
export const formatMetadataFields = ({ metadata }) =>
  new Map(Object.entries(metadata).map(([name, value]) =>
    [name, typeof value === "string" ? value : JSON.stringify(value)]));

/**
 * Return a short label for the directory of each of `images`. It is the last component or, where images of one name
 * are in several directories, starts at the first component that differs between them.
 */
export function abbreviateDirectories(images) {
  const paths = images.map(({ name, label }) => ({ name, components: label.match(/[^/]*\/|^[A-Z]:\\|(?<=^[A-Z]:.*)[^\\]*\\/gy) ?? [] }));
  const pathsByName = Map.groupBy(paths, ({ name }) => name);
  return paths.map(({ name, components }) => {
    const differenceIndex = components.findIndex((component, index) =>
      pathsByName.get(name).some((other) => other.components[index] !== component));
    const lastIndex = components.length - 1;
    return components.slice(differenceIndex < 0 ? lastIndex : Math.min(differenceIndex, lastIndex)).join("");
  });
}
