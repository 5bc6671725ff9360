"""An offline write-back queue to WebDAV, S3 and folders. See docs/files.md."""
