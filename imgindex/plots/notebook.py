"""Matches and clusters as HTML, with embedded thumbnails."""

from html import escape
from pathlib import Path

from imgindex import open_index
from imgindex.core.errors import Error
from imgindex.core.results import Cluster, Clusters, Matches
from imgindex.formatting.escaping import escape_unprintable
from imgindex.formatting.labels import abbreviate_key, format_count
from imgindex.index import Index
from imgindex.plots import thumbnails

THUMBNAIL_SIDE = 112
MAX_MATCHES, MAX_CLUSTERS = 60, 20  # a notebook saves its output, at about 4 KB per thumbnail
MAX_SINGLE_CLUSTER_MEMBERS, MAX_LISTED_CLUSTER_MEMBERS = 24, 6


def render_html(result: object, index_directory: Path) -> str | None:
    """Return HTML for `result` (matches, clusters or a cluster) from the index in `index_directory`.

    Returns None, so that IPython shows plain text, if `result` is empty or the index cannot be read.
    """
    try:
        with open_index.open(index_directory) as index:  # the result may have outlived its `with` block
            if isinstance(result, Matches) and result:
                return _render_matches(index, result)
            if isinstance(result, Clusters) and result:
                fragments = (
                    _render_cluster(index, cluster, MAX_LISTED_CLUSTER_MEMBERS)
                    for cluster in result[:MAX_CLUSTERS]
                )
                return "".join(fragments) + _render_omitted_count(len(result) - MAX_CLUSTERS)
            return (
                _render_cluster(index, result, MAX_SINGLE_CLUSTER_MEMBERS)
                if isinstance(result, Cluster)
                else None
            )
    except Error:
        return None


def _render_matches(index: Index, matches: Matches) -> str:
    """Return HTML for the first `MAX_MATCHES` of `matches`, with thumbnails from `index`."""
    caption_by_key = {match.key: f"{match.relation} {match.distance:.2f}" for match in matches[:MAX_MATCHES]}
    return _render_thumbnails(index, caption_by_key) + _render_omitted_count(len(matches) - MAX_MATCHES)


def _render_cluster(index: Index, cluster: Cluster, max_members: int) -> str:
    """Return HTML for `cluster`: a heading and up to `max_members` thumbnails from `index`."""
    keys = thumbnails.sample_cluster_keys(cluster.representative, cluster.keys, max_members)
    heading = f"<p><b>Cluster {cluster.cluster}</b>: {format_count(cluster.size, 'image')}</p>"
    return heading + _render_thumbnails(
        index, dict.fromkeys(keys, "") | {cluster.representative: "representative"}
    )


def _render_thumbnails(index: Index, caption_by_key: dict[str, str]) -> str:
    """Return HTML with a captioned thumbnail from `index` for each key of `caption_by_key`.

    Names are in <code>, where MathJax does not parse dollar signs as a formula.
    """
    figures = (
        f'<figure title="{escape(escape_unprintable(key))}" '
        f'style="margin:0;width:{THUMBNAIL_SIDE}px;font-size:11px">'
        f'<img alt="" src="{_make_thumbnail_url(index, key)}" '
        f'style="display:block;width:{THUMBNAIL_SIDE}px;height:{THUMBNAIL_SIDE}px;'
        'object-fit:contain;background:#8882">'
        '<figcaption><code style="font:inherit;overflow-wrap:anywhere">'
        f"{escape(abbreviate_key(key, 36))}</code>"
        f"<br><b>{caption}</b></figcaption></figure>"
        for key, caption in caption_by_key.items()
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:8px">{"".join(figures)}</div>'


def _make_thumbnail_url(index: Index, key: str) -> str:
    """Return a JPEG data URL of the thumbnail of `key` in `index`."""
    return thumbnails.make_data_url(thumbnails.load_key_thumbnail(index, key, THUMBNAIL_SIDE), "jpeg")


def _render_omitted_count(omitted_count: int) -> str:
    """Return an "and N more" paragraph, or "" if `omitted_count` is not positive."""
    return f"<p>and {omitted_count:,} more</p>" if omitted_count > 0 else ""
