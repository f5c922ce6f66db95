"""The local map: depth from earlier scans, for the pixels above and below the newest scan."""
