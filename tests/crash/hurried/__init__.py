"""An app that cuts a cluster's longest waits to a second or two. It does so again in a spawned process."""
