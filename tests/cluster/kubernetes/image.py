"""A container image that needs no registry. Its programs come from the machine's /usr, which pods mount."""

import hashlib
import json
import platform
import shutil
import tarfile

IMAGE = "localhost/bare:1"


def write_image(folder, busybox):
    """An archive as `docker save` writes it. Left to itself it sleeps, so it also serves as the pause image."""
    root, parts = folder / "root", folder / "parts"
    for path in (root / "usr", root / "etc", root / "tmp", parts):
        path.mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    shutil.copy(busybox, root / "busybox")
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    layer = _pack(root, parts / "layer.tar").read_bytes()
    settings = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/busybox", "sleep", "86400"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    (parts / "settings.json").write_text(json.dumps(settings))
    index = [{"RepoTags": [IMAGE], "Config": "settings.json", "Layers": ["layer.tar"]}]
    (parts / "manifest.json").write_text(json.dumps(index))
    return _pack(parts, folder / "image.tar")


def _pack(folder, target):
    with tarfile.open(target, "w") as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name)
    return target
