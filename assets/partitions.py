"""One partition per submission, keyed by its id. Dagster cannot map two dynamic sets many-to-one, hence one."""

import dagster as dg

models = dg.DynamicPartitionsDefinition(name="models")
