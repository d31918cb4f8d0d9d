"""Opens the store that the settings choose."""

from pathlib import Path

from modelyard.store.config import StoreSettings
from modelyard.store.folder import FolderStore
from modelyard.store.interface import Store


def open_store(settings: StoreSettings, folder: Path) -> Store:
    """`folder` is the store itself, or this machine's cache of a remote one."""
    return FolderStore(folder)
