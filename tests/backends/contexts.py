"""What the contracts need of an installation, without a registry."""

import shutil
import uuid

from modelyard.backends.interfaces import BackendContext
from modelyard.core.home import Home
from modelyard.store.config import StoreSettings
from modelyard.store.opening import open_store
from modelyard.store.sources.models import Folders


def make_context(folder, store_settings=None):
    home, settings = Home(folder), store_settings or StoreSettings()
    store = open_store(settings, home.folder("store"))
    return BackendContext(uuid.uuid4().hex[:12], home, Folders(store, home.folder("models")), settings)


def new_key(kind):
    return f"{kind}-{uuid.uuid4().hex[:24]}"


def publish_copy(context, folder, kind="files"):
    key = new_key(kind)
    return context.folders.store.publish(
        key, shutil.copytree(folder, context.home.folder("copies") / key), {}
    )
