"""Where an admin site serves a drive's files."""

from urllib.parse import urlencode

from django.urls import NoReverseMatch, reverse

DOWNLOAD = "outbox_files_node_download"


def download_url(site_name: str, remote: str, path: str) -> str:
    """Empty if that site has no such page. The path is a parameter, because browsers rewrite some in a URL's own."""
    try:
        return f"{reverse(f'{site_name}:{DOWNLOAD}')}?{urlencode({'remote': remote, 'path': path})}"
    except NoReverseMatch:
        return ""
