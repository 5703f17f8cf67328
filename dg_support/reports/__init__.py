"""Pictures, pages, comparisons, and the scoring of other detectors' files."""
