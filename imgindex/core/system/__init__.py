"""Everything that differs by operating system. `posix` and `windows` define the same names."""

import sys

from imgindex.core.system.volumes import Mount as Mount

if sys.platform == "win32":
    from imgindex.core.system.windows import *  # noqa: F403
else:
    from imgindex.core.system.posix import *  # noqa: F403
