"""What a run was trained on, as figures and as a page."""
