"""The confidence bands, and the defaults and ranges of the masking parameters. Importable without torch.

| Confidence | Pixel |
| --- | --- |
| 1 | A measured return |
| `STRICT_CONFIDENCE` to below 1 | A certain estimate; higher for a smaller expected error |
| `DECIDED_CONFIDENCE` | A snapped depth edge, a foreground patch or a filled hole |
| `MAP_CONFIDENCE` | Outside the newest scan, from the local map |
| Above 0 to below `MIN_CONFIDENCE` | An estimate that the rules reject |
| 0 | Without support from any return; always masked |
"""

STRICT_CONFIDENCE = 0.15
"""As `min_confidence`, this gives the strict mask: returns and certain estimates only."""
DECIDED_CONFIDENCE = 0.12
MAP_CONFIDENCE = 0.08

MIN_CONFIDENCE = 0.05
"""The default `min_confidence`. Pixels below it are masked."""
MIN_CONFIDENCE_RANGE = (0.0, 1.0)

SUPPORT_RADIUS = 8.0
"""The widest gap in the scan that is filled, as the approximate count of missing returns."""
SUPPORT_RADIUS_RANGE = (0.0, 1000.0)
