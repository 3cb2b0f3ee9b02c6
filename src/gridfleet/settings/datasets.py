"""Input data, and the campaigns that say how much of it must be in place."""

from typing import Annotated

from pydantic import Field

from gridfleet.common.rng import child_key, key_of
from gridfleet.common.settings import Count, Name, Names, Positive, Settings, Share, Size, setting


class Dataset(Settings):
    """Input of requests. Its files are all alike."""

    name: Name = setting("dataset", "Requests name it with `input_dataset`.")
    files: Annotated[Count, Field(le=5_000_000)] = setting(100, "How many it has.")
    files_per_block: Positive = setting(25, "A block is placed, and made an element, as a whole.")
    events_per_file: Positive = setting(10_000, "Events in each.")
    lumis_per_file: Positive = setting(10, "Luminosity sections in each.")
    file_size: Size = setting("2GB", "What HPSS has to read and to cache.")
    sites: Names = setting([], "Where it is to begin with. If empty: somewhere off these sites.")
    tape: bool = setting(False, "Jobs must stage their input files from HPSS.")

    @property
    def blocks(self) -> int:
        return -(-self.files // self.files_per_block)

    def block(self, number: int) -> range:
        """The numbers of a block's files. Both count from 0."""
        first = number * self.files_per_block
        return range(first, min(first + self.files_per_block, self.files))

    def file_key(self, number: int) -> int:
        return child_key(key_of(f"dataset {self.name}"), number)


class Campaign(Settings):
    name: Name = setting("campaign", "Requests name it with `campaign`.")
    partial_copy: Share = setting(1, "The share of input files in place at which `staging` ends.")
