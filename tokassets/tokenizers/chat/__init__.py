"""Chat templates: rendering them safely, and finding the tokens that are trained."""
