"""The next runs, for any model and any answer."""
