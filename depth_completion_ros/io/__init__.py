"""File formats and output directories. Readers enforce size limits, and writers are atomic."""
