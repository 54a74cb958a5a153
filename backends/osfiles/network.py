"""Recognising a network file system, on Linux and Windows."""

import os
from contextlib import suppress
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")
# Not 9p or virtiofs, through which a sandbox or a virtual machine sees the disk of its own host.
_NETWORK_TYPES = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse"),
}


def network_file_system(real_path: str) -> str | None:
    """The kind of network file system that a file is on, or would be made on. None if it is local, or not known."""
    path = Path(real_path)
    if os.name == "nt":  # The real path of a file on a mapped drive names its server too.
        drive = path.drive.upper().replace("\\\\?\\UNC", "\\")
        return "a Windows share" if drive.startswith("\\\\") and drive[2] not in "?." else None
    with suppress(OSError):
        device = next(filter(os.path.exists, (path, *path.parents))).stat().st_dev
        for mount in MOUNT_TABLE.read_text(errors="replace").split("\n"):
            fields, _, source = mount.partition(" - ")
            kind = source.partition(" ")[0]
            if kind in _NETWORK_TYPES and fields.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return kind
    return None
