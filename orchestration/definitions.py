"""The definitions that `modelyard up` and `dagster dev` load, for a home that has its own Dagster instance."""

import dagster as dg

from orchestration.factory import assemble
from resources.namespace import Namespace

# Heavy work already runs in worker processes, and a process per step would add seconds to each step.
definitions = dg.Definitions.merge(assemble(Namespace()), dg.Definitions(executor=dg.in_process_executor))
