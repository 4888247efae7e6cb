"""What the two comparisons of an export no longer have, now that they are one."""

import re

from ..worker.export import comparison

ROUNDING_GAP = comparison.ROUNDING_GAP["f16"]
OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp")
