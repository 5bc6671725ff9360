"""The standalone project: settings from the environment, `up`, and the demo."""
