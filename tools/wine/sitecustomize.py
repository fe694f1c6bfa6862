"""Makes Python behave under Wine 8 as it does on Windows. Each Python process of the tests imports this."""

import _winapi
import nt
import ntpath

ERROR_NOT_SUPPORTED, ERROR_MORE_DATA = 50, 234


def get_final_path_name(path):
    """Return the real path of `path`. Wine fails past 260 characters, and resolves a share to its drive."""
    try:
        final_path = nt._getfinalpathname(path)
    except OSError as error:
        if error.winerror == ERROR_MORE_DATA:  # `realpath` then resolves a shorter ancestor
            error.winerror = ERROR_NOT_SUPPORTED
        raise
    return "\\\\?\\UNC" + path[1:] if path[:12] == "\\\\localhost\\" else final_path


ntpath._getfinalpathname = get_final_path_name
del _winapi.CopyFile2  # Wine lacks it, and `shutil` does without
