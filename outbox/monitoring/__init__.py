"""Status, metrics, alerts and retention, built from the apps' panels. The pages are in `outbox.admin`."""
