"""The thresholds of the alignment decisions.

A z-score is the height of a score peak over the scores of other rotations. Noise exceeds 5.3 in 1% of
trials, and real streets give 10 to 17. A gain is a score difference in standard errors over image patches.
"""

import numpy as np

MIN_FIT_Z = 6.0
"""A lower peak is no evidence, so the state is unknown."""
MIN_CHANGE_Z = 7.5
"""A lower peak causes no correction and no warning, and does not end a refutation."""
MIN_REFUTATION_Z = 8.3
"""Other geometry with a lower peak does not refute the given geometry."""
MIN_REFUTATION_RATIO = 1.5
"""Other geometry must exceed the z-score of any small rotation or clock offset by this factor."""
MIN_CANDIDATE_Z = 4.0
"""A hypothesis with a lower z-score is discarded, in the coarse search and on each subset that tests it."""
MIN_GAIN = 2.7
"""An explanation must have this gain over each alternative."""
MIN_SIGNIFICANCE = 2.5
"""An angle or a clock offset is established if it exceeds this many standard errors."""
EQUIVALENT_SCORE_RATIO = 0.85
"""An explanation with this fraction of the best score fits equally well."""
TOLERANCE_RAD = np.radians(0.36)
"""The largest tilt of the optical axis, or roll, that is estimated for a calibrated rig."""
MAX_CORRECTION_RAD = np.radians(3.3)
"""The largest rotation that is corrected: 3 degrees, plus the estimation error."""
MAX_TIME_OFFSET_S = 0.5
"""The largest clock offset that is searched for."""
MIN_TIME_OFFSET_S = 0.015
"""A smaller clock offset is not corrected."""
