"""What Django's `dumpdata` and `loaddata` need in order to move every row to another database."""
