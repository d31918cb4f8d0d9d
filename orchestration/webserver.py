"""`python -P -m orchestration.webserver`: Dagster's UI, with one lookup made quick.

To show an asset's checks, Dagster 1.13 asks its database whether each partition exists, one query apiece and on
every refresh. Its loader can answer from the list of partitions that it keeps for the request.
"""

from dagster._core.instance.types import CachingDynamicPartitionsLoader
from dagster_webserver.cli import main


def _has_partition(
    loader: CachingDynamicPartitionsLoader, partitions_def_name: str, partition_key: str
) -> bool:
    return partition_key in loader.get_dynamic_partitions(partitions_def_name)


if __name__ == "__main__":
    CachingDynamicPartitionsLoader.has_dynamic_partition = _has_partition  # type: ignore[method-assign,assignment]
    main()  # type: ignore[no-untyped-call]
