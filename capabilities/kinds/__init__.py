"""This app's kinds of work. Importing their modules registers them."""

from capabilities.kinds import drift, projections  # noqa: F401
