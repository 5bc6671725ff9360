"""Storage for WsgiDAV that turns every path into NFC, as Nextcloud does."""

import unicodedata

from wsgidav.fs_dav_provider import FilesystemProvider


class Provider(FilesystemProvider):
    def _loc_to_file_path(self, path, environ=None):
        return super()._loc_to_file_path(unicodedata.normalize("NFC", path), environ)
