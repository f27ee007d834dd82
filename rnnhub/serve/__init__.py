"""The HTTP API, and the model browser on its front page."""
