"""What staff and operators are told, all from the panels that the apps register. The pages are in `outbox.admin`."""
