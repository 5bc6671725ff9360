"""The URL at which an admin site serves a drive's files."""

from urllib.parse import urlencode

from django.urls import NoReverseMatch, reverse

DOWNLOAD = "outbox_files_node_download"


def download_url(site_name: str, remote: str, path: str) -> str:
    """Return "" if that site has no such page. The path goes in the query, because browsers rewrite URL paths."""
    try:
        return f"{reverse(f'{site_name}:{DOWNLOAD}')}?{urlencode({'remote': remote, 'path': path})}"
    except NoReverseMatch:
        return ""
