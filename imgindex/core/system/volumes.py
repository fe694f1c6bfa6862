"""The description of a mounted file system."""

from typing import NamedTuple

NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "afs", "ceph", "lustre", "gpfs"),
    *("9p", "virtiofs", "vboxsf", "vmhgfs-fuse", "prl_fs"),  # a virtual machine's view of its host
    *("sshfs", "glusterfs", "rclone", "s3fs", "gcsfuse", "gvfsd-fuse"),
    "remote drive",  # any share on Windows, which reports the server's file system type
)


class Mount(NamedTuple):
    source: str
    file_system_type: str
    root: str  # the directory of the file system that is mounted: "/" except for a bind mount or subvolume

    @property
    def is_remote(self) -> bool:
        """Whether another machine serves the file system."""
        return self.file_system_type.removeprefix("fuse.") in NETWORK_FILE_SYSTEMS
