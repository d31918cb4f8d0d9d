"""One home's parts, put together as its settings say. Each is opened when it is first used."""

from functools import cached_property
from typing import TYPE_CHECKING

from modelyard.home import Home
from modelyard.registry.aliases import Aliases
from modelyard.registry.database import Database
from modelyard.registry.holds import Holds
from modelyard.registry.journal import Journal
from modelyard.registry.leases import Leases
from modelyard.registry.statuses import Statuses
from modelyard.registry.submissions import Submissions

if TYPE_CHECKING:
    from modelyard.compute.interface import Compute
    from modelyard.deployers.interface import Deployer
    from modelyard.settings import Settings
    from modelyard.store.interface import Store


class Yard:
    def __init__(self, home: Home | None = None) -> None:
        self.home = home or Home.default()
        self.database = Database.in_folder(self.home.folder())
        self.submissions = Submissions(self.database)
        self.statuses = Statuses(self.database)
        self.aliases = Aliases(self.database)
        self.journal = Journal(self.database)
        self.holds = Holds(self.database)
        self.leases = Leases(self.database)

    @cached_property
    def settings(self) -> "Settings":
        from modelyard.settings import load_settings

        return load_settings(self.home)

    @cached_property
    def store(self) -> "Store":
        from modelyard.store.folder import FolderStore

        return FolderStore(self.home.folder("store"))

    @cached_property
    def compute(self) -> "Compute":
        from modelyard.compute.local import LocalCompute

        return LocalCompute(self.home.folder("jobs"))

    @cached_property
    def deployer(self) -> "Deployer":
        from modelyard.deployers.local import LocalDeployer

        return LocalDeployer(self.home.folder("endpoints"))
